"""The built-in kernels under NVIDIA's compute-sanitizer."""

import re
import shutil

import pytest
from conftest import BUILD

# Between them they run the checksum, the conversions, the repacking both ways, and the codec.
TESTS = (
    "*.CastsNumbersThatStraddleChunks/gpu",
    "*.AnUnalignedPlainTensorIsRightBesideOneThatIsCast/gpu",
    "*.ThousandsOfTinyCastsFitTheSmallestStaging/gpu",
    "*.StridedRowsMoveBothWaysAndLeaveTheGapsAlone/gpu",
    "*.ManyFilesFillManyAllocationsByEveryRoute/gpu",
    "Routes.PinnedIsExactAtAnyOffsetWarmOrCold",
    "CodecKernels.EncodeTheBytesOfTheHost",
    "CodecKernels.DecodeEveryTypeAtEverySize",
    "CodecKernels.FindTheFaultsThatTheHostFindsInDamagedBlocks",
    "*CompressedLoad.FillsAnOddAddressAndNothingAroundIt/gpu",
)


@pytest.mark.parametrize("machine", ["real"], indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_no_fault(machine, tool):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not sanitizer:
        pytest.skip("there is no CUDA toolkit")
    flags = (f"--tool={tool}", "--error-exitcode=9", "--report-api-errors=no")
    passed = 0
    for layer in ("codec", "tensors", "transfer"):
        tests = (BUILD / f"bin/headrace_{layer}_tests", f"--gtest_filter={':'.join(TESTS)}")
        result = machine.run(sanitizer, *flags, *tests)
        assert result.returncode == 0, result.stdout
        passed += int(re.search(r"PASSED  \] (\d+) test", result.stdout)[1])
    assert passed == len(TESTS)
