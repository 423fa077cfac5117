"""One module for each command. Its function's parameters are the flags; its docstring is the help.

A command imports its libraries when it runs, so that neither --help nor another command waits.
"""

from collections.abc import Callable

from fixmatch_boss.commands import (
    audit,
    embed,
    evaluate,
    export,
    label,
    predict,
    prepare,
    report,
    serve,
    sort,
    suggest,
    table,
    train,
)

COMMANDS: dict[str, Callable[..., None]] = {
    module.__name__.rpartition(".")[2]: module.run_command
    for module in (
        *(train, label, predict, serve, evaluate, export, embed),
        *(suggest, report, audit, sort, table, prepare),
    )
}
