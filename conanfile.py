import json
import os
import re
import shlex
import subprocess
import sys
from typing import Any, ClassVar

from conan import ConanFile
from conan.errors import ConanException
from conan.tools.build import check_min_cppstd
from conan.tools.files import copy, load
from conan.tools.scm import Version


class Reprise(ConanFile):
    """The package holds the headers and the probe. libtorch is found on the consumer's machine."""

    name = "reprise"
    description = "CUDA graphs for libtorch"
    license = "MIT"
    package_type = "header-library"
    # Conan replaces these two declarations with objects of its own.
    settings: Any = "compiler"
    options: ClassVar[Any] = {"separate_compilation": [True, False]}
    default_options: ClassVar = {"separate_compilation": False}
    exports = "meson.build"
    exports_sources = ("LICENSE", "include/*", "tools/probe.py")
    no_copy_source = True
    test_package_folder = "tests/packaging/conan"

    def set_version(self) -> None:
        project = load(self, os.path.join(self.recipe_folder, "meson.build"))
        self.version = re.findall(r"\bversion: '(.+)'", project)[0]

    def validate(self) -> None:
        if self.settings.get_safe("compiler.cppstd"):
            check_min_cppstd(self, 20)

    def package_id(self) -> None:
        self.info.clear()

    def package(self) -> None:
        copy(self, "LICENSE", self.source_folder, os.path.join(self.package_folder, "licenses"))
        for pattern in ("include/*", "tools/probe.py"):
            copy(self, pattern, self.source_folder, self.package_folder)

    def package_info(self) -> None:
        command = [
            "python3" if getattr(sys, "frozen", False) else sys.executable,
            os.path.join(self.package_folder, "tools/probe.py"),
            "--libtorch=" + self.conf.get("user.reprise:libtorch", default=""),
            "--cuda=" + self.conf.get("user.reprise:cuda", default="auto"),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise ConanException(f"{shlex.join(command)}\n{result.stderr}")
        findings = json.loads(result.stdout)
        self.cpp_info.bindirs = []
        self.cpp_info.libdirs = []
        self.cpp_info.includedirs += findings["include_dirs"]
        self.cpp_info.defines = findings["defines"]
        if self.options.separate_compilation:
            self.cpp_info.defines.append("REPRISE_SEPARATE_COMPILATION")
        compiler = self.settings.compiler
        if compiler == "clang" and Version(compiler.version) >= 18:
            self.cpp_info.cxxflags = findings["clang_args"]
        self.cpp_info.exelinkflags = findings["link_args"]
        self.cpp_info.sharedlinkflags = findings["link_args"]
