import ast
import re
import sys
import tomllib

from tests.running import REPOSITORY

# Where a module is not named as the package that provides it.
PACKAGES = {
    "cuda": "cuda-pathfinder",
    "cupy": "cupy-cuda13x",
    "PIL": "pillow",
    "pynvml": "nvidia-ml-py",
    "re2": "google-re2",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def imported_modules():
    for file in (REPOSITORY / "gpucheck").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_imported_package_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    requirements = [line for lines in (project["dependencies"], *extras) for line in lines]
    declared = {re.match(r"[\w-]+", line)[0].lower() for line in requirements}
    modules = {name.partition(".")[0] for name in imported_modules()}
    modules -= {"gpucheck", *sys.stdlib_module_names}
    assert "click" in modules
    needed = {PACKAGES.get(module, module).lower().replace("_", "-") for module in modules}
    assert needed - declared == set()
