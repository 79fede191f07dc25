#!/usr/bin/env python3
"""Regenerates ruccl-cuda's PTX with NVIDIA's own wheels, and checks it with ptxas.

Needs Linux on x86-64 and pip, but no GPU and no CUDA toolkit. The wheels go into target/.
"""

import argparse
import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "ruccl-cuda/kernels/fold.cu"
PTX = SOURCE.with_suffix(".ptx")

# A driver cannot compile PTX newer than itself, so this old release serves the most users.
VERSION = "11.8.89"
WHEELS = [f"nvidia-cuda-nvrtc-cu11=={VERSION}", f"nvidia-cuda-nvcc-cu11=={VERSION}"]
TOOLS = ROOT / f"target/cuda-{VERSION}"
NVRTC = TOOLS / "nvidia/cuda_nvrtc/lib"
PTXAS = TOOLS / "nvidia/cuda_nvcc/bin/ptxas"

# Exact IEEE arithmetic, so that results have the CPU's bits.
OPTIONS = ["-arch=compute_70", "-std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true"]
ARCHITECTURES = ["sm_70", "sm_80", "sm_90"]


def install_tools() -> None:
    if not (PTXAS.exists() and NVRTC.exists()):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", str(TOOLS), *WHEELS], check=True)


def compile_to_ptx(source: bytes) -> str:
    # NVRTC looks for its builtins by name, and finds them only if they are already loaded.
    ctypes.CDLL(str(NVRTC / "libnvrtc-builtins.so.11.8"))
    nvrtc = ctypes.CDLL(str(NVRTC / "libnvrtc.so.11.2"))
    program = ctypes.c_void_p()

    def text(name: str) -> str:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{name}"](program, buffer)
        return buffer.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, SOURCE.name.encode(), 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(f"{SOURCE.name} does not compile:\n{text('ProgramLog')}")
    return text("PTX")


def tidy(ptx: str) -> str:
    """Drops comments and blank lines, which every program that uses the crate would carry."""
    lines = (" ".join(line.split("//")[0].split()) for line in ptx.splitlines())
    header = f"// Generated from {SOURCE.name} by scripts/cuda_ptx.py with NVRTC {VERSION}."
    return "\n".join([header, *filter(None, lines)]) + "\n"


def assemble(architecture: str) -> str:
    """Returns a summary of what ptxas made of the PTX, or exits if a kernel uses local memory."""
    command = [str(PTXAS), "--verbose", f"-arch={architecture}", "-o", "/dev/null", str(PTX)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    frames = re.findall(r"properties for (\w+)\s+(\d+ bytes stack frame.*)", done.stderr)
    if done.returncode != 0 or len(frames) != PTX.read_text().count(".entry"):
        sys.exit(f"ptxas did not report on every kernel for {architecture}:\n{done.stderr}")
    for kernel, frame in frames:
        if re.search("[1-9]", frame):
            sys.exit(f"{kernel} uses local memory on {architecture}: {frame}")
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", done.stderr)]
    return (
        f"{architecture}: {len(frames)} kernels, no stack, no spills, "
        f"{min(registers)} to {max(registers)} registers"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the PTX is out of date")
    check = parser.parse_args().check

    install_tools()
    ptx = tidy(compile_to_ptx(SOURCE.read_bytes()))
    if not check:
        PTX.write_text(ptx)
    elif ptx != PTX.read_text():
        sys.exit(f"{PTX.name} is out of date; run scripts/cuda_ptx.py and commit the result")
    with ThreadPoolExecutor() as pool:
        print("\n".join(pool.map(assemble, ARCHITECTURES)))


if __name__ == "__main__":
    main()
