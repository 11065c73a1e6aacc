"""Makes the sandbox of the `code` reward available to users' tools and environments."""

from typing import Any

from trainer.errors import BadInput
from trainer.rewards.code.options import CodeOptions
from trainer.system.sandbox import Execution, open_sandbox
from trainer.system.user_code import MissingPackage


class PythonSandbox:
    """Runs Python programs without access to the network or to the user's files.

    The constructor takes the same options as the built-in `code` reward. The option `sandbox="none"` turns the
    isolation off.
    """

    def __init__(self, **options: Any) -> None:
        self._options = CodeOptions.from_kwargs(options, "PythonSandbox")
        try:
            self._sandbox = open_sandbox(self._options.sandbox, self._options.image, "PythonSandbox")
        except BadInput as error:
            # The compute nodes may have a sandbox that the login node lacks. MissingPackage tells `check` that the
            # error may be specific to this machine.
            raise MissingPackage(*error.errors) from None

    def run(self, program: str, stdin: str = "") -> Execution:
        """Returns the program's `stdout`, `stderr` and `exit_code`, and the limit that it `exceeded`, if any."""
        return self._sandbox.run(program, stdin, self._options.limits)
