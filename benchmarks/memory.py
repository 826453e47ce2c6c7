"""Peak memory of a large model in half precision, each job in a new process."""

import subprocess
import sys
import tempfile

import torch
import transformers

from benchmarks.harness import header, row
from benchmarks.setting import Setting

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
START = "import sys, time, torch; start = time.time(); ids = torch.arange(100, 116)[None]\n"
END = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], time.time() - start)"
OURS = "import entoscope as es; model = es.load(sys.argv[1], dtype='auto')\n"
JOBS = {
    "plain `transformers`, one pass": "import transformers; torch.set_grad_enabled(False)\n"
    "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='auto')(ids)",
    "`load`, then the logit lens on every layer": OURS
    + "cache = es.record(model, ids); es.logit_lens(es.activations(cache, 'resid.post'), cache)",
    "`load`, then a `search` of all its neurons": OURS
    + "cache = es.record(model); es.search(es.weights(cache, 'mlp.post'), cache, 100)",
}


def main(setting: Setting) -> None:
    header("A random 1.2B Llama in bfloat16 (2.5 GB), 16 tokens", "job", "peak MB", "against plain", "time")
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(**LLAMA)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        peaks = []
        for name, code in JOBS.items():
            done = subprocess.run([sys.executable, "-c", START + code + END, folder], capture_output=True, check=True)
            kilobytes, seconds = map(float, done.stdout.split()[-2:])
            peaks.append(kilobytes * 1024 / 1e6)
            row(name, f"{peaks[-1]:,.0f}", f"{peaks[-1] / peaks[0]:.2f}x", f"{seconds:.1f} s")
