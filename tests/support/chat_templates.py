"""Chat templates for episodes of several turns."""

# As published in tokenizer_config.json of HuggingFaceTB/SmolLM2-135M-Instruct, under the Apache License 2.0.
SMOLLM2 = (
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n' }}"
    "{% endif %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# The others are written for these tests. Like Qwen's, this has a default system message that lists the tools,
# writes calls in the Hermes format, and puts the results of a turn into one user message.
_LIKE_QWEN = r"""
{{- '<|im_start|>system\nYou are a model.' }}
{%- for tool in tools or [] %}{{ '\n' ~ tool | tojson }}{% endfor %}
{{- '<|im_end|>\n' }}
{%- for message in messages %}
  {%- if message.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\n<tool_response>\n' ~ message.content ~ '\n</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- else %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    CONTENT
    {%- for call in message.tool_calls or [] %}
      {{- '\n' if message.content or not loop.first }}
      {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
"""
LIKE_QWEN2_5 = _LIKE_QWEN.strip().replace("CONTENT", "{{- message.content }}")

# A turn loses its thinking once a user has spoken after it, and the last turn gets an empty block if it has none.
_THINKING = r"""
    {%- if messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
      {{- message.content.split('</think>')[-1].lstrip('\n') }}
    {%- else %}
      {%- set is_bare = message.role == 'assistant' and '</think>' not in message.content %}
      {{- '<think>\n\n</think>\n\n' if loop.last and is_bare }}
      {{- message.content }}
    {%- endif %}
"""
LIKE_QWEN3 = _LIKE_QWEN.strip().replace("CONTENT", _THINKING.strip()) + (
    r"{{- '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}"
)

# As Gemma's, which knows neither tools nor a system role.
TWO_ROLES = (
    "{% for message in messages %}{{ raise_exception('no') if message.role not in ('user', 'assistant') }}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
