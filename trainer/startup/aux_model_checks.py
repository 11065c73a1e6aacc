"""Checks, before a job is queued, that its auxiliary models suit the policy and the data."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from trainer.config import Config
from trainer.config.judge import JUDGE
from trainer.data import load_tokenizer
from trainer.data.chat_template import RENDER_ERRORS, ChatEncoder
from trainer.errors import BadInput, RewardError, suggest
from trainer.images.processor import ImageProcessor
from trainer.models.files import ModelFiles
from trainer.models.judge import judge_config
from trainer.models.rope import context_length
from trainer.models.support import model_errors
from trainer.models.vision import why_blind
from trainer.models.weight_checks import fit_errors
from trainer.types import Prompt

REWARD_MODEL = "reward.model"
_PROBE_SIZES = ((16, 16), (640, 480), (3000, 4000))


def aux_model_errors(config: Config, has_weights: Callable[[str], bool] = lambda key: True) -> Iterator[str]:
    """Yields the errors in the auxiliary models' files.

    `has_weights` takes a model's config key, and says whether its weights should have been downloaded by now.
    """
    for key, aux_model in config.aux_models.items():
        try:
            aux_config = config.for_aux_model(aux_model)
            files = ModelFiles(aux_config.model.path)
            errors = list(files.weight_errors() if has_weights(key) else ())
            if key == REWARD_MODEL:
                errors += list(_classifier_errors(files)) or fit_errors(
                    files, "reward", aux_config.model.trust_remote_code
                )
            elif key == JUDGE:
                errors += _judge_errors(config, files)
            else:
                errors += model_errors(aux_config, files, "value" if key == "critic" else "language")
        except BadInput as error:
            errors = list(error.errors)
        yield from _under_key(key, errors)


def tokenizer_errors(config: Config, tokenizer: Any) -> Iterator[str]:
    """Yields an error for each teacher or critic whose vocabulary differs from the policy's.

    Teachers and critics read the policy's token ids. A reward model or a judge reads text with its own tokenizer, so
    its vocabulary may differ.
    """
    for key, aux_model in config.aux_models.items():
        try:
            model = config.for_aux_model(aux_model).model
            vocab = (own_tokenizer := load_tokenizer(model)).get_vocab()
            if key == JUDGE:
                ChatEncoder(own_tokenizer, judge_config(config).data)
            sizes = [ModelFiles(path).text_config.get("vocab_size", 0) for path in (model.path, config.model.path)]
        except BadInput as error:
            yield from _under_key(key, error.errors)
            continue
        if key in (REWARD_MODEL, JUDGE):
            continue
        mismatches = sorted(
            (index, token) for token, index in tokenizer.get_vocab().items() if vocab.get(token) != index
        )
        if mismatches:
            index, token = mismatches[0]
            yield (
                f"{key}.path: its tokenizer is not the policy's: {len(mismatches):,} tokens differ, such as "
                f"{token!r}, whose id is {index} in model.path and {vocab.get(token, 'unknown')} in {key}.path. "
                "Choose a model of the same family"
            )
        elif sizes[0] < sizes[1]:
            yield f"{key}.path: it has embeddings for {sizes[0]:,} tokens, but the policy can sample {sizes[1]:,}"
        elif config.distillation.loss == "forward_kl" and config.distillation.top_k > sizes[1]:
            yield f"distillation.top_k: the policy has only {sizes[1]:,} tokens"


def processor_errors(config: Config, policy: ImageProcessor) -> Iterator[str]:
    """Yields an error for each teacher or critic that would tokenize an image differently from the policy."""
    for key, aux_model in config.aux_models.items():
        if not (model := config.for_aux_model(aux_model).model).vision:
            continue
        try:
            if reason := why_blind(ModelFiles(model.path)):
                raise BadInput(reason)
            processor = ImageProcessor(model, config.data)
            if any(processor.tokens(size).tolist() != policy.tokens(size).tolist() for size in _PROBE_SIZES):
                raise BadInput("its image tokens differ from the policy's; choose a model of the same family")
        except BadInput as error:
            yield from _under_key(key, error.errors)


def source_errors(config: Config, sources: Collection[str]) -> Iterator[str]:
    """Yields an error if a teacher has no rows, or a row has no teacher. `sources` are the training data sources."""
    options = config.distillation
    for source in options.by_source:
        if source not in sources:
            yield f"distillation.by_source.{source}: no row has this data_source; {suggest(source, list(sources))}"
    if options.teachers and (missing := [source for source in sources if not options.teacher_of(source).path]):
        yield f"distillation.teacher.path: missing, and the rows of {', '.join(missing)} have no teacher in by_source"


def reward_model_tokens(tokenizer: Any, prompt: Prompt, response: str) -> Any:
    """Returns the token ids that a reward model reads for a prompt and a response."""
    if not tokenizer.chat_template:
        question = next((turn["content"] for turn in reversed(prompt.messages) if turn["role"] == "user"), "")
        return tokenizer(question, response, verbose=False)["input_ids"]
    chat = [*prompt.messages, {"role": "assistant", "content": response}]
    try:
        return tokenizer.apply_chat_template(chat, return_dict=False, tokenizer_kwargs={"verbose": False})
    except RENDER_ERRORS as error:
        raise RewardError(f"reward.model.path: its chat template refuses row {prompt.row}: {error}") from error


def template_errors(config: Config, prompts: Iterable[Prompt]) -> Iterator[str]:
    """Yields an error if the reward model's chat template rejects a prompt.

    Whether a template rejects a chat depends on the roles of its messages. So only one prompt is tried for each
    sequence of roles.
    """
    if config.reward.model.path is None:
        return
    tokenizer, tried = load_tokenizer(config.for_aux_model(config.reward.model).model), set()
    try:
        for prompt in prompts:
            if (roles := tuple(message["role"] for message in prompt.messages)) not in tried:
                tried.add(roles)
                reward_model_tokens(tokenizer, prompt, "A response.")
    except RewardError as error:
        yield f"{error}; its roles are {', '.join(roles)}"


def _judge_errors(config: Config, files: ModelFiles) -> Iterator[str]:
    architecture = (files.config.get("architectures") or [""])[0]
    if architecture.endswith("Classification"):
        yield f"{files.folder} holds a {architecture}, but a judge generates text; give it as reward.model.path"
    longest, positions = judge_config(config).max_sequence_tokens, context_length(files.text_config)
    if positions and longest > positions:
        yield f"it has {positions} positions, but reward.judge.max_prompt_tokens and max_response_tokens need {longest}"


def _classifier_errors(files: ModelFiles) -> Iterator[str]:
    architectures = files.config.get("architectures") or ["model of no stated class"]
    labels = len(files.config.get("id2label") or ()) or files.config.get("num_labels", 2)
    if not architectures[0].endswith("ForSequenceClassification"):
        yield f"model.path: {files.folder} holds a {architectures[0]}, but a reward model must be a sequence classifier"
    elif labels != 1:
        yield f"model.path: the classifier in {files.folder} has {labels} labels, but a reward model must have one"


def _under_key(key: str, errors: Collection[str]) -> Iterator[str]:
    """Rewrites errors about `model.path` so that they name an auxiliary model's key instead."""
    for problem in errors:
        if problem.startswith("data.chat_template_kwargs"):
            yield key + problem.removeprefix("data")
        else:
            yield f"{key}.path: {problem.removeprefix('model.path: ')}"
