import json
import shlex
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import probe


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def libtorch(root, version=(2, 11, 0), cuda="13.0", backend="cuda", cxx11=True, suffix=""):
    parts = zip(("MAJOR", "MINOR", "PATCH"), version, strict=True)
    defines = "".join(f"#define TORCH_VERSION_{name} {number}\n" for name, number in parts)
    write(root / "include/torch/headeronly/version.h", defines)
    write(root / "include/ATen/cuda/CUDAConfig.h", "code=sm_90a;arch=compute_120,code=sm_120")
    write(root / "share/cmake/Caffe2/Caffe2Targets.cmake", "USE_DISTRIBUTED;USE_C10D_NCCL")
    write(root / f"lib/libc10.so{suffix}", "_ZN3c103fooB5cxx11Ev" if cxx11 else "_ZN3c103fooESs")
    for name in ("torch", "torch_cpu", *([f"torch_{backend}"] if backend else [])):
        write(root / f"lib/lib{name}.so{suffix}")
    if backend:
        write(root / f"lib/libc10_{backend}.so{suffix}", f"\0libcudart.so.{cuda[:2]}\0")
        write(root / "version.py", f"cuda: Optional[str] = '{cuda}'")
    return root


def cuda(prefix, version=13000, headers=tuple(probe.CUDA_HEADERS), runtime=True):
    for header in headers:
        write(prefix / "include" / header, f"#define CUDART_VERSION  {version}")
    if runtime:
        write(prefix / f"lib/libcudart.so.{version // 1000}")
    return prefix


class Probe(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(prefix="with a space ")
        self.addCleanup(scratch.cleanup)
        self.top = Path(scratch.name)
        self.torch = self.top / "site/torch"
        self.wheel = self.top / "site/nvidia/cu13"
        self.toolkit = self.top / "toolkit"
        self.gpus = []
        # Hides what this machine has installed.
        for patch in (
            mock.patch.object(probe, "SYSTEM_PREFIXES", (self.top / "usr",)),
            mock.patch.object(probe, "gpu_architectures", lambda: self.gpus),
            mock.patch.object(sys, "executable", ""),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def find(self, option="auto", **env):
        return probe.probe(str(self.torch), option, env=env)

    def refusal(self, *parts, option="auto", **env):
        with self.assertRaises(probe.ProbeError) as caught:
            self.find(option, **env)
        for part in parts:
            self.assertIn(part, str(caught.exception))
        return caught.exception

    def test_sources_are_tried_in_order(self):
        names = ("option", "variable", "python", "conda", "usr")
        roots = {name: str(libtorch(self.top / name, backend="")) for name in names}
        write(self.top / "bin/python3", f"#!/bin/sh\necho '{roots['python']}/__init__.py'")
        (self.top / "bin/python3").chmod(0o755)
        env = {
            "LIBTORCH": roots["variable"],
            "PATH": str(self.top / "bin"),
            "CONDA_PREFIX": roots["conda"],
        }
        self.assertEqual(probe.probe(roots["option"], env=env).root, roots["option"])
        for name, variable in zip(names[1:], [*env, None], strict=True):
            self.assertEqual(probe.probe(env=env).root, roots[name])
            env.pop(variable, None)

    def test_finding_nothing_says_what_was_tried_and_what_to_do(self):
        with self.assertRaisesRegex(probe.ProbeError, "(?s)conda prefix.*system.*pip install"):
            probe.probe(env={"CONDA_PREFIX": str(self.top)})

    def test_a_wrong_name_is_not_passed_over_for_another_libtorch(self):
        libtorch(self.top / "usr", backend="")
        self.refusal("the libtorch option: no libtorch headers", str(self.torch))

    def test_a_conda_prefix_brings_its_own_cpp_runtime(self):
        libtorch(self.torch, backend="")
        write(self.torch / "lib/libstdc++.so.6", "")
        self.assertNotIn("libstdc++", self.find().link_args[0])
        (self.torch / "conda-meta").mkdir()
        self.assertIn("libstdc++.so.6", self.find().link_args[0])

    def test_clang_is_told_to_use_old_names_only_where_libtorch_has_them(self):
        library = libtorch(self.torch, backend="") / "lib/libtorch_cpu.so"
        for arguments, flags in (("fLi0E", "-fclang-abi-compat=17"), ("f", "")):
            write(library, f"\0_ZNK2at10TensorBase14const_data_ptrI{arguments}EEPKT_v\0")
            self.assertEqual(probe.render(self.find(), "clang-flags"), flags)

    def test_an_old_libtorch_is_refused(self):
        libtorch(self.torch, version=(2, 9, 1))
        self.refusal("2.9.1", "too old", "2.10 or later")

    def test_complete_wheels_serve_without_a_toolkit(self):
        libtorch(self.torch)
        cuda(self.wheel)
        found = self.find()
        self.assertEqual(
            (found.version, found.flavour, found.cuda_version, found.libraries, found.cxx11_abi),
            ("2.11.0", "cuda", "13.0", "split", True),
        )
        self.assertIn("REPRISE_HAS_CUDA=1", found.defines)
        self.assertIn(str(self.wheel / "include"), found.include_dirs)
        self.assertRegex(found.link_args[0], "--no-as-needed.*libtorch_cuda.so.*libcudart.so.13")
        self.assertIn(f"-Wl,-rpath,{self.wheel / 'lib'}", found.link_args)

    def test_cuda_12_wheels_come_in_pieces(self):
        libtorch(self.torch, cuda="12.8")
        for index, header in enumerate(probe.CUDA_HEADERS):
            cuda(self.top / f"site/nvidia/part{index}", 12080, [header], runtime=index == 0)
        write(self.top / "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
        found = self.find("enabled")
        self.assertEqual(len(found.include_dirs), 2 + len(probe.CUDA_HEADERS))
        self.assertIn(f"-Wl,-rpath,{self.top / 'site/nvidia/cuda_nvrtc/lib'}", found.link_args)

    def test_a_toolkit_gives_headers_but_the_runtime_stays_the_one_libtorch_loads(self):
        libtorch(self.torch)
        cuda(self.wheel, headers=["cuda_runtime_api.h"])
        found = self.find(CUDA_HOME=str(cuda(self.toolkit)))
        self.assertEqual(found.include_dirs[2:], [str(self.toolkit / "include")])
        self.assertIn(str(self.wheel / "lib/libcudart.so.13"), found.link_args[0])

    def test_missing_headers_turn_graphs_off_unless_the_option_insists(self):
        libtorch(self.torch)
        cuda(self.wheel, headers=[h for h in probe.CUDA_HEADERS if "/" not in h])
        found = self.find()
        self.assertIn("REPRISE_HAS_CUDA=0", found.defines)
        self.assertIn("crt/host_defines.h", found.no_cuda_reason)
        self.assertIn("libtorch_cuda.so", found.link_args[0])
        error = self.refusal("crt/host_defines.h", "pip install", option="enabled")
        self.assertEqual(error.wheels, ["cuda-toolkit[crt,cccl]==13.0.*"])

    def test_clashing_major_versions_stop_unless_cuda_is_disabled(self):
        libtorch(self.torch)
        cuda(self.wheel, headers=[])
        home = str(cuda(self.toolkit, 12080))
        self.refusal("CUDA 13.0", "CUDA 12.8", home, CUDA_HOME=home)
        self.assertFalse(self.find("disabled", CUDA_HOME=home).has_cuda)

    def test_another_toolkit_is_no_clash_when_a_matching_one_is_there(self):
        libtorch(self.torch)
        cuda(self.top / "usr/cuda-13.1", 13010)
        found = self.find(CUDA_HOME=str(cuda(self.toolkit, 12080)))
        self.assertEqual(found.include_dirs[2:], [str(self.top / "usr/cuda-13.1/include")])

    def first_with(self, header, found):
        return next(Path(d).parent for d in found.include_dirs if (Path(d) / header).is_file())

    def test_another_minor_version_only_fills_gaps(self):
        libtorch(self.torch)
        cuda(self.wheel, headers=[h for h in probe.CUDA_HEADERS if "/" not in h])
        found = self.find(CUDA_HOME=str(cuda(self.toolkit, 13020)))
        for header in probe.CUDA_HEADERS:
            expected = self.toolkit if "/" in header else self.wheel
            self.assertEqual(self.first_with(header, found), expected)

    def test_a_toolkit_that_fills_a_gap_hides_no_wheel(self):
        libtorch(self.torch, cuda="12.8")
        runtime = cuda(self.top / "site/nvidia/cuda_runtime", 12080, ["cuda_runtime_api.h"])
        cublas = cuda(self.top / "site/nvidia/cublas", 12080, ["cublas_v2.h"], runtime=False)
        found = self.find(CUDA_HOME=str(cuda(self.toolkit, 12040)))
        self.assertEqual(self.first_with("cuda_runtime_api.h", found), runtime)
        self.assertEqual(self.first_with("cublas_v2.h", found), cublas)

    def test_nccl_in_a_toolkit_does_not_put_its_cuda_first(self):
        libtorch(self.torch)
        cuda(self.wheel)
        write(self.toolkit / "include/nccl.h")
        found = self.find(CUDA_HOME=str(cuda(self.toolkit, 13020)))
        self.assertEqual(self.first_with("cuda_runtime_api.h", found), self.wheel)
        self.assertEqual(self.first_with("nccl.h", found), self.toolkit)

    def test_a_missing_runtime_is_named(self):
        libtorch(self.torch)
        self.refusal("libcudart.so.13", "CUDA_HOME")

    def test_cpu_and_rocm_builds_work_without_graphs(self):
        for backend, flavour in (("", "cpu"), ("hip", "rocm")):
            libtorch(self.torch, backend=backend)
            found = self.find()
            self.assertEqual((found.flavour, found.has_cuda), (flavour, False))
            self.refusal(f"a {flavour} build", option="enabled")

    def test_one_library_with_a_versioned_name_and_the_old_abi(self):
        libtorch(self.torch, backend="", cxx11=False, suffix=".2.11")
        (self.torch / "lib/libtorch_cpu.so.2.11").unlink()
        found = self.find()
        self.assertEqual(found.libraries, "single")
        self.assertIn("_GLIBCXX_USE_CXX11_ABI=0", found.defines)
        self.assertIn("libtorch.so.2.11", found.link_args[0])

    def test_nccl_needs_its_header(self):
        libtorch(self.torch)
        cuda(self.wheel)
        self.assertNotIn("USE_C10D_NCCL", self.find().defines)
        write(self.top / "site/nvidia/nccl/include/nccl.h")
        self.assertIn("USE_C10D_NCCL", self.find().defines)
        self.assertIn(str(self.top / "site/nvidia/nccl/include"), self.find().include_dirs)

    def test_architectures_come_from_the_gpus_then_the_variable_then_libtorch(self):
        libtorch(self.torch)
        cuda(self.wheel)
        self.assertEqual(self.find().architectures, ["9.0a", "12.0"])
        self.assertEqual(self.find(TORCH_CUDA_ARCH_LIST="8.0;8.6").architectures, ["8.0", "8.6"])
        self.gpus = ["9.0", "9.0"]
        self.assertEqual(self.find(TORCH_CUDA_ARCH_LIST="8.0").architectures, ["9.0"])

    def test_every_format_keeps_paths_with_spaces_whole(self):
        libtorch(self.torch, backend="")
        found = self.find()
        self.assertEqual(shlex.split(probe.render(found, "cflags")), found.compile_args)
        self.assertEqual(shlex.split(probe.render(found, "libs")), found.link_args)
        self.assertEqual(json.loads(probe.render(found, "json"))["root"], str(self.torch))
        self.assertIn(f"root\t{self.torch}", probe.render(found, "table").splitlines())


if __name__ == "__main__":
    unittest.main()
