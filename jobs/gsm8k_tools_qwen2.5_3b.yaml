# GRPO on GSM8K, with and without a tool that checks an answer.
name: gsm8k-tools-qwen2.5-3b
config: ../configs/gsm8k_tools_qwen2.5_3b.yaml
resources: {nodes: 1, devices_per_node: 8, time: "24:00:00"}
sweep:
  variants:
    with-tool: {}
    without-tool:
      episode: null
      data.system_prompt: Solve the problem step by step.
