"""The real NVRTC needs no GPU to compile."""

import re

import pytest

from gpucheck.device import kernels

KERNELS = {"square_plus_one"} | {
    f"{name}_{width}" for name in ("fill", "count_wrong") for width in (1, 2, 4, 8)
}


def compile_for(source, architecture):
    from cupy.cuda import nvrtc

    if architecture < 75 and nvrtc.getVersion()[0] >= 13:
        pytest.skip("CUDA 13 has dropped this architecture")
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    nvrtc.compileProgram(program, [f"-arch=sm_{architecture}"])
    return nvrtc.getPTX(program).decode()


@pytest.mark.parametrize("architecture", [61, 75, 90])
def test_every_kernel_compiles(architecture):
    assert set(re.findall(r"\.entry (\w+)", compile_for(kernels.SOURCE, architecture))) == KERNELS


def test_the_compiler_would_notice_a_mistake():
    with pytest.raises(RuntimeError, match="NVRTC_ERROR_COMPILATION"):
        compile_for(kernels.SOURCE.replace("period", "", 1), 90)
