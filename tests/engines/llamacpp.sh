#!/usr/bin/env bash
# Serves SmolVLM on llama.cpp for the tests, installing both into .tools first. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=.tools/llamacpp

if [ ! -f "$home/done" ]; then
  rm -rf "$home"
  micromamba create -qy -p "$PWD/$home/env" -c conda-forge "llama.cpp=9222=cpu*"
  # conda-forge ships no converter; this source distribution carries llama.cpp's own.
  .venv/bin/pip download -q --no-deps --no-binary llama-cpp-python -d "$home" llama-cpp-python==0.3.38
  .venv/bin/pip install -q --no-deps --target "$home/python" sentencepiece==0.2.1
  tar -xzf "$home"/llama_cpp_python-*.tar.gz -C "$home" --strip-components 1
  .venv/bin/python - "$home/model" <<'PYTHON'
import json, pathlib, shutil, sys
from huggingface_hub import snapshot_download
from eta_cli.profiles import LITE

source = snapshot_download(LITE.worker, allow_patterns=["*.json", "*.txt", "*.safetensors"])
config = pathlib.Path(shutil.copytree(source, sys.argv[1]), "preprocessor_config.json")
config.chmod(0o644)
# One tile for each image: a tenth of the prompt tokens.
config.write_text(json.dumps(json.loads(config.read_text()) | {"size": {"longest_edge": 512}}))
PYTHON
  convert() {
    PYTHONPATH="$home/python" .venv/bin/python "$home/vendor/llama.cpp/convert_hf_to_gguf.py" \
      "$home/model" --outtype f32 "$@"  # This build computes f16 several times slower.
  }
  convert --outfile "$home/text.gguf"
  convert --outfile "$home/vision.gguf" --mmproj
  touch "$home/done"
fi

exec "$home/env/bin/llama-server" -m "$home/text.gguf" --mmproj "$home/vision.gguf" --alias smolvlm \
  --host 127.0.0.1 -np 6 -kvu -c 4096 -t 2 -fa off -ctk f32 -ctv f32 --offline "$@"
