import pytest

from fixmatch_boss.config.resolution import resolve_settings


@pytest.mark.parametrize(
    "given, expected",
    [
        ({}, (30, 9, 0.06, 8e-4, 0.88, 0.95, 0.25)),
        ({"balance": 1}, (30, 9, 0.06, 8e-4, 0.88, 0.95, 0.25)),
        ({"balance": 3, "delta": 0}, (30, 9, 0.06, 8e-4, 0.88, 0.9, None)),
        ({"method": "fixmatch", "augment": "d.d.d"}, (64, 7, 0.03, 5e-4, 0.88, 0.95, None)),
    ],
)
def test_cifar_defaults_to_the_papers_settings(given, expected):
    settings = resolve_settings({"dataset": "cifar10p.3@10-1", **given})
    assert (
        settings.batch,
        settings.uratio,
        settings.lr,
        settings.wd,
        settings.mom,
        settings.confidence,
        settings.delta,
    ) == expected
    assert (settings.arch, settings.scales, settings.repeat, settings.filters) == (
        "resnet",
        3,
        4,
        32,
    )
    assert (settings.augment, settings.weak_pass, settings.train_kimg, settings.wu) == (
        "cta",
        "joint",
        32768,
        1,
    )


@pytest.mark.parametrize(
    "dataset", ["digits", "mnist.1@10-1", "svhnp.1@10-1", "svhn_noextra.1@40-1"]
)
def test_digits_are_never_mirrored(dataset):
    assert resolve_settings({"dataset": dataset}).mirror is False


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--dataset=cifar11.1@10-1", "Unknown data set 'cifar11.1@10-1'"),
        ("--dataset=cifar100.1@10-1", "a class would have no label"),
        ("--dataset=cifar10p.3@60-1", "true labels of unlabeled images"),
        ("--dataset=cifar10", "cifar10.1@10-1"),
        ("--delta=0.8", "--delta=0.8 must be below --confidence=0.8"),
        ("--delT=0.5 --confidence=0.4", "--delta=0.5 must be below"),
        ("--balance=2 --delta=0.1", "--delta has no effect with --balance=2"),
        ("--balance=5", "one of 0, 1, 2, 3, 4"),
        ("--method=fixmatch --balance=4", "--method=boss"),
        ("--method=supervised --wu=2", "--wu has no effect"),
        ("--scales=1 --repeat=3", "--repeat has no effect"),
        ("--lr=nan", "above 0"),
        ("--batch=many", "--batch=many"),
        ("--balanse=4", "Did you mean --balance?"),
        ("prepare --lr=0.1", "--lr has no effect on prepare"),
        ("trian", "no command 'trian'"),
    ],
)
def test_a_user_error_prints_one_line_and_exits_with_status_2(cli, arguments, message):
    process = cli(*arguments.split())
    assert process.returncode == 2
    assert message in process.stderr and process.stderr.count("\n") == 1


@pytest.mark.parametrize("flag, status", [("--help", 0), ("--delta=0.99", 2)])
def test_help_and_flag_errors_do_not_import_tensorflow(launch_cli, flag, status):
    process = launch_cli(flag, PYTHONPROFILEIMPORTTIME="1")
    output, imports = process.communicate()
    assert process.returncode == status and "--delta" in output + imports
    assert "absl" in imports and "tensorflow" not in imports
