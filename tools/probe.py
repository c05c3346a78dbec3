#!/usr/bin/env python3
"""Finds libtorch and the CUDA headers that match it, and prints how to build against them.

It only reads files: torch is never imported and nothing is compiled. Meson, CMake and Conan all
run this one file, so it needs nothing but Python's standard library.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import json
import mmap
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

OLDEST_LIBTORCH = (2, 10)
SYSTEM_PREFIXES = (Path("/usr/local"), Path("/opt"), Path("/usr"))

# What libtorch's CUDA headers include, and NVIDIA's wheel for each: (CUDA 12, CUDA 13 and later).
CUDA_HEADERS = {
    "cuda_runtime_api.h": ("nvidia-cuda-runtime-cu12", "cudart"),
    "crt/host_defines.h": ("nvidia-cuda-nvcc-cu12", "crt"),
    "nv/target": ("nvidia-cuda-cccl-cu12", "cccl"),
    "cublas_v2.h": ("nvidia-cublas-cu12", "cublas"),
    "cusparse.h": ("nvidia-cusparse-cu12", "cusparse"),
    "cusolverDn.h": ("nvidia-cusolver-cu12", "cusolver"),
}


class ProbeError(Exception):
    """What was tried and what to do. `wheels` are pip requirements that would mend it."""

    def __init__(self, message: str, wheels: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.wheels = list(wheels)


@dataclasses.dataclass(frozen=True)
class Findings:
    root: str
    found_by: str
    version: str
    cxx11_abi: bool
    flavour: str  # cpu, cuda or rocm
    libraries: str  # split (libtorch_cpu beside libtorch) or single
    cuda_version: str  # the CUDA that libtorch was built with
    has_cuda: bool  # REPRISE_HAS_CUDA: a CUDA libtorch, and CUDA's headers in reach
    no_cuda_reason: str
    nccl: bool
    gloo: bool
    architectures: list[str]
    include_dirs: list[str]
    defines: list[str]
    clang_args: list[str]  # to add when compiling with Clang 18 or later
    link_args: list[str]

    @property
    def compile_args(self) -> list[str]:
        return [f"-D{d}" for d in self.defines] + [f"-isystem{d}" for d in self.include_dirs]


def read(path: Path) -> str:
    return path.read_text(encoding="latin-1") if path.is_file() else ""


def search(pattern: str, *paths: Path) -> str:
    """The pattern's first group in the first file that has it, or nothing."""
    return next((m[1] for path in paths if (m := re.search(pattern, read(path)))), "")


def unique(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(paths))


def library_dirs(prefix: Path) -> list[Path]:
    nested = [*prefix.glob("lib/*-linux-gnu"), *prefix.glob("targets/*/lib")]
    return [prefix / "lib", prefix / "lib64", *sorted(nested)]


def find_library(name: str, prefixes: Iterable[Path]) -> Path | None:
    """`name` or, as wheels have no unversioned names, `name` with a version after it."""
    for directory in (d for prefix in prefixes for d in library_dirs(prefix)):
        if matches := [*directory.glob(name), *sorted(directory.glob(f"{name}.*"))]:
            return matches[0]
    return None


def python_torch(python: str, env: Mapping[str, str]) -> Path | None:
    code = "import importlib.util as u; print(u.find_spec('torch').origin)"
    answer = subprocess.run([python, "-c", code], env=env, capture_output=True, text=True)
    return Path(answer.stdout.strip()).parent if answer.returncode == 0 else None


def implicit_roots(env: Mapping[str, str]) -> Iterator[tuple[str, Path | None]]:
    on_path = (shutil.which(name, path=env.get("PATH", "")) for name in ("python3", "python"))
    for python in dict.fromkeys(filter(None, [*on_path, sys.executable])):
        yield f"the torch package of {python}", python_torch(python, env)
    if conda := env.get("CONDA_PREFIX"):
        for root in [Path(conda), *Path(conda).glob("lib/python3*/site-packages/torch")]:
            yield "the conda prefix", root
    for prefix in SYSTEM_PREFIXES:
        yield "the system", prefix / "libtorch"
        yield "the system", prefix


def libtorch_version(root: Path) -> tuple[int, ...]:
    headers = [root / "include/torch" / d for d in ("headeronly", "csrc/api/include/torch")]
    parts = [
        search(rf"#define TORCH_VERSION_{part} (\d+)", *(d / "version.h" for d in headers))
        for part in ("MAJOR", "MINOR", "PATCH")
    ]
    return tuple(map(int, parts)) if all(parts) else ()


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


def find_libtorch(option: str, env: Mapping[str, str]) -> tuple[str, Path]:
    """The first libtorch in reach. One that was asked for by name is never passed over."""
    named = option or env.get("LIBTORCH")
    candidates: Iterable[tuple[str, Path | None]] = implicit_roots(env)
    if named:
        candidates = [("the libtorch option" if option else "LIBTORCH", Path(named).absolute())]
    remedy = (
        f"Install libtorch {dotted(OLDEST_LIBTORCH)} or later with `pip install torch`, or set "
        "LIBTORCH to the folder that holds its include/ and lib/."
    )
    tried = []
    for source, root in candidates:
        if root is None:
            tried.append(f"{source}: not installed")
        elif not (version := libtorch_version(root)):
            tried.append(f"{source}: no libtorch headers in {root / 'include'}")
        elif not find_library("libtorch.so", [root]):
            tried.append(f"{source}: no libtorch.so in {root / 'lib'}")
        elif version < OLDEST_LIBTORCH:
            raise ProbeError(
                f"libtorch {dotted(version)} in {root} ({source}) is too old. {remedy}"
            )
        else:
            return source, root
    raise ProbeError("\n  ".join(["libtorch was not found. Tried:", *tried]) + f"\n{remedy}")


def cuda_installs(root: Path, named: Sequence[str], env: Mapping[str, str]) -> list[list[Path]]:
    """Every CUDA in reach, best first. Each is a list of prefixes, as wheels come in pieces."""
    toolkits = [Path(env[v]) for v in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if env.get(v)]
    if nvcc := shutil.which("nvcc", path=env.get("PATH", "")):
        toolkits.append(Path(nvcc).resolve().parents[1])
    for prefix in SYSTEM_PREFIXES:
        toolkits += [*sorted(prefix.glob("cuda*")), prefix]
    places = unique([*(Path(name).absolute() for name in named), root.parent, *toolkits])
    return [
        sorted(place.glob("nvidia/*/")) or [place, *sorted(place.glob("targets/*/"))]
        for place in places
    ]


def headers_version(install: Sequence[Path]) -> tuple[int, ...]:
    headers = (prefix / "include/cuda_runtime_api.h" for prefix in install)
    number = search(r"#define\s+CUDART_VERSION\s+(\d+)", *headers)
    return (int(number) // 1000, int(number) % 1000 // 10) if number else ()


def header_dirs(prefixes: Iterable[Path]) -> list[Path]:
    return [prefix / d for prefix in prefixes for d in ("include", "include/cccl")]


def holder(header: str, prefixes: Iterable[Path]) -> Path | None:
    return next((d for d in header_dirs(prefixes) if (d / header).is_file()), None)


def wheels_for(headers: Iterable[str], cuda: str) -> list[str]:
    """Pip requirements for these headers. Only the compiler's wheels share CUDA's own version."""
    if cuda.startswith("12"):
        names = [CUDA_HEADERS[header][0] for header in headers]
        return [f"{name}=={cuda}.*" if "-cuda-" in name else name for name in names]
    return [f"cuda-toolkit[{','.join(CUDA_HEADERS[header][1] for header in headers)}]=={cuda}.*"]


class CudaClashError(ProbeError):
    """The only complete CUDA in reach is of another major version than libtorch's."""


def find_cuda_headers(cuda: str, installs: Sequence[Sequence[Path]]) -> list[Path]:
    """Include directories of libtorch's CUDA major version: one install if any is complete.

    Another minor version gives only those headers that no install of libtorch's own has.
    """
    wanted = tuple(map(int, cuda.split(".")))
    versions = [(headers_version(install), install) for install in installs]
    matching = [install for version, install in versions if version[:1] == wanted[:1]]
    exact = [install for version, install in versions if version == wanted]
    loose = [install for version, install in versions if not version]
    pieces = [prefix for install in exact + matching + loose for prefix in install]
    for prefixes in [*(exact or matching), pieces]:
        found = {header: holder(header, prefixes) for header in CUDA_HEADERS}
        if all(found.values()):
            # In the order of the installs, or one that fills a gap would hide a better one.
            return [d for d in unique(header_dirs(prefixes)) if d in found.values()]

    missing = [header for header, directory in found.items() if not directory]
    wheels = wheels_for(missing, cuda)
    remedy = f"run `pip install {shlex.join(wheels)}`, or set CUDA_HOME to a CUDA {cuda} toolkit"
    for version, install in versions:
        if version and version[0] != wanted[0]:
            raise CudaClashError(
                f"libtorch was built with CUDA {cuda}, but the headers in {install[0]} are CUDA "
                f"{dotted(version)}. To mend it, {remedy}. To do without graphs, disable the "
                "cuda option.",
                wheels,
            )
    looked = ", ".join(str(p) for p in unique(pieces) if (p / "include").is_dir()) or "no folder"
    raise ProbeError(f"CUDA's {', '.join(missing)} not found in {looked}; {remedy}", wheels)


def gpu_architectures() -> list[str]:
    """The compute capability of each visible GPU, such as "9.0"."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    found = []
    for device in range(count.value):
        major, minor = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        found.append(f"{major.value}.{minor.value}")
    return found


def architectures(root: Path, env: Mapping[str, str]) -> list[str]:
    listed = env.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    config = read(root / "include/ATen/cuda/CUDAConfig.h")
    own = [f"{major}.{minor}" for major, minor in re.findall(r"code=sm_(\d+)(\d[a-z]?)", config)]
    return list(dict.fromkeys(gpu_architectures() or listed or own))


def find_cuda_runtime(root: Path, backend: Path, prefixes: Sequence[Path]) -> tuple[str, Path]:
    """libtorch's CUDA version and the libcudart that it loads; a second copy would not do."""
    name = search(r"(libcudart[-\w]*\.so\.\d+)", backend)
    major = name.rpartition(".")[2]
    version = (
        search(r"cuda\b.*= '(\d+\.\d+)", root / "version.py")
        or re.sub(r"(\d)$", r".\1", search(r"\+cu(\d+)", root / "build-version"))
        or major
    )
    if not version:
        raise ProbeError(f"{backend} does not say which CUDA it was built with; use a release.")
    name = name or f"libcudart.so.{version.partition('.')[0]}"
    if runtime := find_library(name, [root, *sorted(root.parent.glob("nvidia/*/")), *prefixes]):
        return version, runtime
    wheels = wheels_for(["cuda_runtime_api.h"], version)
    raise ProbeError(
        f"libtorch in {root} needs {name}, which is neither beside it nor in a CUDA toolkit. Run "
        f"`pip install {shlex.join(wheels)}`, or set CUDA_HOME to a CUDA {version} toolkit.",
        wheels,
    )


def clang_args(library: Path) -> list[str]:
    """Clang 18 renamed templates with an enable_if parameter, and libtorch may export some."""
    old_name = b"_ZNK2at10TensorBase14const_data_ptrIfLi0EEEPKT_v"
    if library.stat().st_size == 0:
        return []
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return ["-fclang-abi-compat=17"] if content.find(old_name) >= 0 else []


def link_args(libraries: Sequence[Path], loaded_later: Sequence[Path]) -> list[str]:
    # No symbol of libtorch_cuda is named by a typical program, so --as-needed would drop it and
    # the program would see no GPU. One argument keeps build systems from reordering the list.
    # Conda's libtorch needs the newer C++ runtime beside it, which the run path loads anyway.
    folder = libraries[0].resolve().parent
    runtime = [*folder.glob("libstdc++.so.6")] if (folder.parent / "conda-meta").is_dir() else []
    kept = ",".join(map(str, [*libraries, *runtime]))
    run_paths = unique(library.parent for library in [*libraries, *loaded_later])
    return [
        f"-Wl,--push-state,--no-as-needed,{kept},--pop-state",
        *(f"-Wl,-rpath,{path}" for path in run_paths),
        "-ldl",
        "-pthread",
    ]


def probe(
    libtorch: str = "",
    cuda: str = "auto",
    cuda_paths: Sequence[str] = (),
    env: Mapping[str, str] = os.environ,
) -> Findings:
    """`cuda` is a Meson feature: "enabled" insists on it, "disabled" does without."""
    found_by, root = find_libtorch(libtorch, env)
    names = ("torch", "torch_cpu", "torch_cuda", "torch_hip", "c10", "c10_cuda", "c10_hip")
    parts = {name: path for name in names if (path := find_library(f"lib{name}.so", [root]))}
    flavour = "rocm" if "c10_hip" in parts else "cuda" if "c10_cuda" in parts else "cpu"
    libraries = list(parts.values())
    include_dirs = [root / "include", root / "include/torch/csrc/api/include"]
    loaded_later: list[Path] = []
    cuda_version, nccl_headers = "", None
    reason = f"libtorch in {root} is a {flavour} build; install a CUDA build"

    if flavour == "cuda":
        installs = cuda_installs(root, cuda_paths, env)
        prefixes = [prefix for install in installs for prefix in install]
        cuda_version, runtime = find_cuda_runtime(root, parts["c10_cuda"], prefixes)
        libraries.append(runtime)
        major = cuda_version.partition(".")[0]
        if nvrtc := find_library(f"libnvrtc.so.{major}", [runtime.parents[1], *prefixes]):
            loaded_later.append(nvrtc)
        reason = "the cuda option is disabled"
        if cuda != "disabled":
            try:
                include_dirs += find_cuda_headers(cuda_version, installs)
                nccl_headers = holder("nccl.h", [*sorted(root.parent.glob("nvidia/*/")), *prefixes])
                reason = ""
            except ProbeError as error:
                if cuda == "enabled" or isinstance(error, CudaClashError):
                    raise
                reason = str(error)
    elif cuda == "enabled":
        raise ProbeError(f"The cuda option is enabled, but {reason}.")

    exported = "".join(
        read(directory / "cmake/Caffe2/Caffe2Targets.cmake")
        for directory in [root / "share", *library_dirs(root)]
    )
    features = {
        "USE_DISTRIBUTED": True,
        "USE_C10D_GLOO": (root / "include/gloo").is_dir(),
        "USE_C10D_NCCL": nccl_headers is not None,
    }
    defines = [name for name, usable in features.items() if usable and name in exported]
    if nccl_headers and "USE_C10D_NCCL" in defines:
        # Ahead of the toolkit, whose nccl.h may be another release than the one libtorch loads.
        # A folder with CUDA's headers in it goes last, as those may be of another version.
        in_toolkit = (nccl_headers / "cuda_runtime_api.h").is_file()
        include_dirs.insert(len(include_dirs) if in_toolkit else 2, nccl_headers)
    cxx11_abi = bool(search(r"(_ZN3c10\w*cxx11)", parts.get("c10", parts["torch"])))
    return Findings(
        root=str(root),
        found_by=found_by,
        version=dotted(libtorch_version(root)),
        cxx11_abi=cxx11_abi,
        flavour=flavour,
        libraries="split" if "torch_cpu" in parts else "single",
        cuda_version=cuda_version,
        has_cuda=not reason,
        no_cuda_reason=reason,
        nccl="USE_C10D_NCCL" in defines,
        gloo="USE_C10D_GLOO" in defines,
        architectures=architectures(root, env) if flavour == "cuda" else [],
        # Naming /usr/include would break the standard library's #include_next.
        include_dirs=[str(d) for d in unique(include_dirs) if d != Path("/usr/include")],
        defines=[
            f"REPRISE_HAS_CUDA={int(not reason)}",
            f"_GLIBCXX_USE_CXX11_ABI={int(cxx11_abi)}",
            *defines,
        ],
        clang_args=clang_args(parts.get("torch_cpu", parts["torch"])),
        link_args=link_args(libraries, loaded_later),
    )


def render(findings: Findings, form: str) -> str:
    if form == "cflags":
        return shlex.join(findings.compile_args)
    if form == "clang-flags":
        return shlex.join(findings.clang_args)
    if form == "libs":
        return shlex.join(findings.link_args)
    fields = {**dataclasses.asdict(findings), "compile_args": findings.compile_args}
    if form == "json":
        return json.dumps(fields, indent=2)
    lines = []
    for key, value in fields.items():
        text = json.dumps(value) if isinstance(value, bool) else value
        lines.append("\t".join([key, *(value if isinstance(value, list) else [text])]))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libtorch", default="", help="the folder with include/ and lib/")
    parser.add_argument("--cuda", choices=["auto", "enabled", "disabled"], default="auto")
    parser.add_argument(
        "--cuda-path",
        action="append",
        default=[],
        help="look here first: a CUDA toolkit, or a site-packages folder with NVIDIA's wheels",
    )
    parser.add_argument(
        "--format",
        choices=["json", "table", "cflags", "clang-flags", "libs"],
        default="json",
        help="table: a key and its values per line, tab-separated; the last three: shell words",
    )
    options = parser.parse_args()
    try:
        print(render(probe(options.libtorch, options.cuda, options.cuda_path), options.format))
    except ProbeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
