"""Loads the config's Python tools: functions and classes."""

import inspect

from trainer.config.episodes import EpisodeConfig, ToolConfig
from trainer.envs.tools.base import Tool
from trainer.envs.tools.class_tool import ClassTool
from trainer.envs.tools.executor import ToolExecutor
from trainer.envs.tools.function_tool import FunctionTool
from trainer.errors import BadInput
from trainer.system.user_code import MissingPackage, load_function


async def start_python_tools(episode: EpisodeConfig, executor: ToolExecutor) -> dict[str, Tool]:
    tools = {name: python_tool(name, settings) for name, settings in episode.tools.items()}
    for tool in tools.values():
        await tool.start(executor, episode)
    return dict(tools)


def python_tool(name: str, settings: ToolConfig) -> FunctionTool | ClassTool:
    try:
        found = load_function(settings.source, "function or class")
    except BadInput as error:
        if isinstance(error, MissingPackage) and "No module named 'verl" in str(error):
            fix = "a tool needs no base class, decorator or response type from verl, so remove the import"
            raise BadInput(f"episode.tools.{name}: {error}; {fix}") from error
        raise type(error)(f"episode.tools.{name}: {error}") from error
    return ClassTool(name, found, settings) if inspect.isclass(found) else FunctionTool(name, found, settings)
