from pathlib import Path

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
SAMPLES = ROOT / "data"
NOTEBOOKS = ROOT / "notebooks"
