"""The files that tell CMake and pkg-config about the library, and the filling of templates."""

from importlib import resources
from string import Template

from .. import __version__
from .target import Target

_FILES = ("anynorm.pc", "anynormConfig.cmake", "anynormConfigVersion.cmake")


def package_files(target: Target, openmp: bool) -> dict[str, str]:
    """Their texts, by name. None holds a path."""
    return {name: filled(name, target, openmp) for name in _FILES}


def filled(name: str, target: Target, openmp: bool, **words: object) -> str:
    """The text of the file `name`, from its template."""
    # Microsoft's C library has the maths functions in it, and there is no libm.
    libraries = [] if target.triple.endswith("-msvc") else ["m"]
    flags = ["-lanynorm", *(f"-l{each}" for each in libraries), *(["-fopenmp"] if openmp else [])]
    template = resources.files(__package__).joinpath(f"{name}.in").read_text()
    return Template(template).substitute(
        words,
        version=__version__,
        triple=target.triple,
        libraries=" ".join(flags),
        cmake_libraries=" ".join(libraries),
        openmp="TRUE" if openmp else "FALSE",
    )
