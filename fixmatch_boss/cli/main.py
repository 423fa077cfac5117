"""The command line: parses flags, runs a command, and prints a user error with exit status 2."""

import difflib
import errno
import inspect
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from fixmatch_boss.commands import COMMANDS
from fixmatch_boss.config.declarations import Rule
from fixmatch_boss.config.hyperparameters import Hyperparameter
from fixmatch_boss.config.messages import format_parameters_as_flags
from fixmatch_boss.config.methods import load_custom_method
from fixmatch_boss.config.scopes import is_custom_method
from fixmatch_boss.config.settings import FIELDS, FLAG_ALIASES, TRAIN_FLAGS, validate_flag
from fixmatch_boss.config.version import __version__
from libml.distributed.runtime import import_tensorflow, start_tensorflow
from libml.errors import Terminated, UserError, WorkerLostError

_FLAG_DEFINERS: dict[Any, Callable[..., Any]] = {
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}
_HELP_FLAGS = {"-h", "--help", "--helpfull"}
_HELP_INDENT = 21


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, which defaults to `sys.argv[1:]`."""
    previous_handler = signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        _run_command(sys.argv[1:] if arguments is None else list(arguments))
    except UserError as error:
        _exit_with_message(format_parameters_as_flags(error), 2)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        remedy = " Free some space, then repeat the command." if error.errno == errno.ENOSPC else ""
        _exit_with_message(f"{error}.{remedy}", 2)
    except WorkerLostError as error:
        print(f"Lost a worker ({error}). Restart all workers to resume.", file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)  # TensorFlow's shutdown would block on the lost worker
    except KeyboardInterrupt as interrupt:
        status = 143 if isinstance(interrupt, Terminated) else 130
        _exit_with_message("Interrupted. Repeat the command to resume.", status)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _raise_terminated(*_: object) -> None:
    raise Terminated


def _exit_with_message(message: str, status: int) -> None:
    print(f"Error: {message}" if status == 2 else message, file=sys.stderr)
    sys.exit(status)


def _run_command(arguments: list[str]) -> None:
    if _HELP_FLAGS & set(arguments):
        return print(_format_help(arguments))
    if "--version" in arguments:
        return print(__version__)
    hyperparameters = _load_hyperparameters(arguments)
    flag_values, positionals = _parse_arguments(arguments, hyperparameters)
    command = positionals.pop(0) if positionals else "train"
    if command not in COMMANDS:
        raise UserError(f"There is no command {command!r}. The commands are {', '.join(COMMANDS)}.")
    _check_arguments(command, flag_values, positionals, hyperparameters)
    from fixmatch_boss.cli.process import configure_process  # too slow to import for --help

    configure_process(sys.stderr if command == "predict" else sys.stdout)
    for name in filter(FIELDS.__contains__, flag_values):
        flag_values[name] = validate_flag(name, flag_values[name])
    COMMANDS[command](*positionals, **flag_values)


def _check_arguments(
    command: str,
    flag_values: dict[str, Any],
    positionals: list[str],
    hyperparameters: dict[str, Hyperparameter],
) -> None:
    """Raise `UserError` unless the arguments match the signature of `command`."""
    supported = {*_list_flags(command), *hyperparameters}
    if unsupported := [name for name in flag_values if name not in supported]:
        raise UserError(f"--{unsupported[0]} has no effect on {command}. See {command} --help.")
    parameters = inspect.signature(COMMANDS[command]).parameters.values()
    for parameter in parameters:
        is_required = (
            parameter.kind == parameter.KEYWORD_ONLY and parameter.default is parameter.empty
        )
        if is_required and not flag_values.get(parameter.name):
            raise UserError(f"{command} needs --{parameter.name}. See {command} --help.")
    if positionals and all(x.kind != x.VAR_POSITIONAL for x in parameters):
        raise UserError(
            f"{command} takes only flags, not {positionals[0]!r}. See {command} --help."
        )


def _load_hyperparameters(arguments: list[str]) -> dict[str, Hyperparameter]:
    """Return the hyperparameters of the custom method that `arguments` name, if any."""
    registry = flags.FlagValues()
    for name in ("method", "strategy"):
        flags.DEFINE_string(name, "", "", flag_values=registry)
    try:
        remaining = registry(["fixmatch-boss", *arguments], known_only=True)
    except flags.Error:
        return {}  # the full parse reports it
    if not is_custom_method(registry.method):
        return {}
    import_tensorflow()
    if not {*_HELP_FLAGS, *COMMANDS.keys() - {"train"}} & set(remaining):
        # The module may create tensors on import, and the strategy must exist before the first.
        start_tensorflow(validate_flag("strategy", registry.strategy or "auto"))
    return load_custom_method(registry.method).hyperparameters


def _parse_arguments(
    arguments: list[str], hyperparameters: dict[str, Hyperparameter]
) -> tuple[dict[str, Any], list[str]]:
    """Return the values of the flags that were passed, and the positional arguments."""
    registry = flags.FlagValues()
    declarations: dict[str, Any] = {**FIELDS, **hyperparameters}
    for name, declaration in declarations.items():
        define_flag = _FLAG_DEFINERS.get(declaration.type, flags.DEFINE_string)
        define_flag(name, None, "", flag_values=registry)
    for alias, name in FLAG_ALIASES.items():
        flags.DEFINE_alias(alias, name, flag_values=registry)
    try:
        positionals = registry(["fixmatch-boss", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        matches = difflib.get_close_matches(error.flagname, declarations, n=1)
        hint = f"Did you mean --{matches[0]}?" if matches else "See --help."
        raise UserError(f"There is no flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    values = {name: registry[name].value for name in declarations}
    return {name: value for name, value in values.items() if value is not None}, positionals


def _list_flags(command: str) -> list[str]:
    parameters = inspect.signature(COMMANDS[command]).parameters
    takes_train_flags = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    return [name for name in parameters if name in FIELDS] + TRAIN_FLAGS * takes_train_flags


def _format_help(arguments: list[str]) -> str:
    command = next((argument for argument in arguments if argument in COMMANDS), None)
    lines = ["Usage: fixmatch-boss [COMMAND] [--flag=value ...]", ""]
    for name in [command] if command else COMMANDS:
        lines.append(f"  {name:<10}{COMMANDS[name].__doc__}")
    lines += ["", f"Flags of {command or 'train'}:"]
    for name in _list_flags(command or "train"):
        field, flag_name = FIELDS[name], "from" if name == "from_run" else name
        help_text, rule = field.metadata["help"], field.metadata["rule"]
        lines.append(_format_flag(flag_name, field.type, help_text, rule))
    if hyperparameters := _load_hyperparameters(arguments):
        lines += ["", "Flags of --method:"]
    for name, declared in hyperparameters.items():
        help_text = f"{declared.help} Default: {declared.default}.".lstrip()
        lines.append(_format_flag(name, declared.type, help_text, declared.rule))
    return "\n".join(lines)


def _format_flag(name: str, value_type: Any, help_text: str, rule: Rule | None) -> str:
    flag = f"  --[no]{name} " if value_type is bool else f"  --{name} "
    return textwrap.fill(
        help_text + (f" ({rule[1]})" if rule else ""),
        width=100,
        initial_indent=flag.ljust(_HELP_INDENT),
        subsequent_indent=" " * _HELP_INDENT,
    )
