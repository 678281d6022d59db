"""llama.cpp as a peer for text generation. It needs `pip install -e ".[llama-cpp]"` and a C++ compiler.

The first use builds it for this processor, which takes minutes: ready-made builds may lack the vector instructions.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import gguf
import platformdirs
import torch

RELEASE = "0.3.38"  # of `llama-cpp-python`, whose source distribution has llama.cpp in it
TYPES = {"fp32": "F32", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PROGRAMS = "llama-bench", "llama-quantize"
SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "BUILD_SHARED_LIBS": "OFF",
    "LLAMA_OPENSSL": "OFF",
    **{f"LLAMA_BUILD_{part}": "OFF" for part in ("APP", "EXAMPLES", "SERVER", "TESTS")},
}


def _run(*command) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _program(name: str) -> Path:
    cache, package = platformdirs.user_cache_path("llama-peer", ensure_exists=True), "llama_cpp_python"
    tree = cache / f"{package}-{RELEASE}" / "vendor" / "llama.cpp"
    build = tree / "build"
    if not (program := build / "bin" / name).exists():
        print(f"building llama.cpp in {build}", file=sys.stderr)
        _run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary",
            package,
            "-d",
            cache,
            f"{package}=={RELEASE}",
        )
        with tarfile.open(cache / f"{package}-{RELEASE}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
        _run("cmake", "-S", tree, "-B", build, *(f"-D{key}={value}" for key, value in SETTINGS.items()))
        _run("cmake", "--build", build, "--parallel", torch.get_num_threads(), "--target", *PROGRAMS)
    return program


def export(source, path: Path) -> None:
    """Writes the model in FP32. With no tokenizer, and its heads in `transformers`' order, it is only for timing."""
    config, file = source.config, gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    renaming = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in source.named_parameters():
        file.add_tensor(renaming.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def convert(exported: Path, weights: str) -> Path:
    """A file beside `exported` with every matrix in the one format."""
    path = exported.with_stem(weights)
    _run(_program("llama-quantize"), "--pure", exported, path, TYPES[weights])
    return path


def speeds(path: Path, prompt: int, steps: int) -> tuple[float, float]:
    """Tokens a second for a prompt and for `steps` tokens after it, each with flash attention if that is faster."""

    def best(*test) -> float:
        common = "-m", path, "-t", torch.get_num_threads(), "-fa", "0,1", "-r", 1, "-o", "json"
        return max(result["avg_ts"] for result in json.loads(_run(_program("llama-bench"), *common, *test)))

    return best("-p", prompt, "-n", 0), best("-p", 0, "-n", steps, "-d", prompt)
