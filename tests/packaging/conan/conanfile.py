import os
import shlex

from conan import ConanFile
from conan.tools.cmake import CMake


class RepriseTest(ConanFile):
    settings = "os", "arch", "compiler", "build_type"
    generators = "CMakeDeps", "CMakeToolchain"

    def requirements(self):
        self.requires(self.tested_reference_str)

    def layout(self):
        self.folders.source = ".."
        self.folders.build = "build"
        self.folders.generators = "build"

    def build(self):
        cmake = CMake(self)
        cmake.configure(variables={"WITH_TORCH_PACKAGE": "OFF"})
        cmake.build()

    def test(self):
        program = shlex.quote(os.path.join(self.build_folder, "consumer"))
        self.run(f"env -i {program} {self.conf.get('user.reprise:test_arguments', default='')}")
