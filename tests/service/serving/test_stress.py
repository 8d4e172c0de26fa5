import subprocess
import sys
from pathlib import Path

import pytest

STRESS = Path(__file__).parents[3] / "benchmarks" / "serving" / "stress.py"


@pytest.mark.slow
def test_the_stress_run_passes():
    assert subprocess.run([sys.executable, STRESS]).returncode == 0
