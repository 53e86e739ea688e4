import pytest

from gpucheck.inputs.program import read_command
from gpucheck.model.errors import InputError


@pytest.mark.parametrize(
    "command",
    [
        "/bin/torchrun a.py",
        "python -m torch.distributed.run a.py",
        "python3.12 -u -W ignore -m deepspeed.launcher.runner a.py",
        "env A=1 numactl -N 0 accelerate launch a.py",
    ],
)
def test_a_second_launcher_is_refused(command):
    with pytest.raises(InputError, match="Give the program alone"):
        read_command(command.split())


@pytest.mark.parametrize(
    "command",
    [
        "python -m mypkg.train configs/deepspeed",
        "python train.py --strategy deepspeed",
        "env A=1 python train.py accelerate",
        "./train srun",
        "python -c pass torchrun",
    ],
)
def test_a_launchers_name_among_the_arguments_is_only_an_argument(command):
    assert read_command(command.split()) == command.split()


def test_a_module_joined_to_its_flag_and_a_script_that_is_not_here():
    with pytest.raises(InputError, match="each would start torch"):
        read_command(["python", "-mtorch.distributed.run", "x.py"])
    words = ["env", "A=1", "./missing.sh", "configs/deepspeed"]
    assert read_command(words) == words
