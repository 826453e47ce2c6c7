"""A run with its files written, against the function calls that it stands for."""

import tempfile

import entoscope as es
from benchmarks.harness import agree, header, medians, row, show
from benchmarks.setting import Setting


def main(setting: Setting) -> None:
    bridge, prompt = setting.bridge, setting.tokens(1, 6)

    def heads() -> object:
        cache = es.record(bridge, prompt, "attn.z", position=-1)
        return es.logit_lens(es.activations(cache, "attn.z"), cache)

    def values() -> object:
        cache = es.record(bridge, sites="mlp.post")
        return es.parameter_lens(es.weights(cache, "mlp.post"), cache)

    header("Configs, with CSV and HTML written", "rows", "run", "functions", "extra time")
    for functions, method, source, text in [
        (heads, "logit_lens", es.ModelLocatorConfig("attn.z", ["layer", "head"], {"position": -1}), prompt),
        (values, "parameter_lens", es.ModelLocatorConfig("mlp.post", ["layer", "neuron"]), None),
    ]:
        with tempfile.TemporaryDirectory() as folder:

            def run(input: object = es.LensInput(es.LensConfig(method=method, source=source, top_k=5), text)) -> object:
                return es.Lens(bridge).apply(input, folder, return_collector=True, verbose=False)

            collector = run()
            agree(collector.dataset.probability, functions().probability)
            times = medians([run, functions], 3)
        row(
            f"{len(collector.result):,}",
            *map(show, times),
            f"{show(times[0] - times[1])} ({times[0] / times[1] - 1:+.0%})",
        )
