"""`ts.compare` on pretrained models: healthy pairs, one planted fault at a time, and a real overflow."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import recording
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import tensorsan as ts

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
TEXT = "The lighthouse keeper climbed the stairs each night, counted the ships, and wrote their names in a book."
PLANTED = "SmolLM2 with a fault in one layer"
Case = tuple[str, str | None, Callable[[], ts.Report]]
"""Its name, what the origin's module must contain (None if it is only rounding), and the comparison."""


def smol_cases() -> Iterator[Case]:
    tokens = AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt").input_ids

    def load(attention: str = "eager", dtype: torch.dtype = torch.float32) -> Any:
        return AutoModelForCausalLM.from_pretrained(SMOL, attn_implementation=attention, dtype=dtype).eval()

    def logits_of(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        return torch.no_grad()(lambda tokens: model(tokens, use_cache=False).logits)

    def versus(model: Any, against: Any) -> ts.Report:
        return ts.compare(
            logits_of(model), (tokens,), against=against if isinstance(against, str) else logits_of(against)
        )

    def planted(plant: Callable[[Any], None], dtype: torch.dtype) -> ts.Report:
        model = load("sdpa", dtype)
        with torch.no_grad():
            plant(model.model.layers[11])
        return versus(model, reference)

    def see_one_ahead(_module: Any, args: Any, kwargs: Any) -> Any:
        allowed = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).tril(1)
        return args, kwargs | {"attention_mask": allowed[None, None]}

    def quantized() -> ts.Report:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        model = copy.deepcopy(reference)
        quantize_(model.model.layers, Int8WeightOnlyConfig())
        return versus(model, reference)

    reference = load()
    yield "SmolLM2, sdpa against eager attention", None, lambda: versus(load("sdpa"), reference)
    yield "SmolLM2, bfloat16 against its float32 shadow", None, lambda: versus(load("sdpa", torch.bfloat16), "float32")
    yield "SmolLM2, bfloat16 against the float32 model", None, lambda: versus(load("sdpa", torch.bfloat16), reference)
    yield "SmolLM2, torchao's int8 weights against float32", None, quantized
    faults: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "epsilon": (
            "post_attention_layernorm",
            lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 0.1),
        ),
        "scale": ("self_attn", lambda layer: setattr(layer.self_attn, "scaling", 1 / 9)),
        "transposed weight": (
            "self_attn.o_proj",
            lambda layer: (w := layer.self_attn.o_proj.weight).copy_(w.T.clone()),
        ),
        "mask off by one": (
            "self_attn",
            lambda layer: layer.self_attn.register_forward_pre_hook(see_one_ahead, with_kwargs=True),
        ),
    }
    for dtype in (torch.float32, torch.bfloat16):
        for name, (module, plant) in faults.items():
            yield (
                f"{PLANTED}: {name}, {str(dtype)[6:]}",
                f"layers.11.{module}",
                lambda plant=plant, dtype=dtype: planted(plant, dtype),
            )


def t5_cases() -> Iterator[Case]:
    def half() -> ts.Report:
        tokenizer = AutoTokenizer.from_pretrained(T5)
        model = AutoModelForSeq2SeqLM.from_pretrained(T5).eval().half()
        batch = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
        labels = tokenizer("Das Haus ist wunderbar.", return_tensors="pt").input_ids
        return ts.compare(torch.no_grad()(lambda: model(**batch, labels=labels).logits), against="float32")

    yield "flan-t5-small under `.half()`, against its float32 shadow", "DenseReluDense.wo", half


def result(report: ts.Report, found: Any, error: float, is_right: bool) -> str:
    if found:
        text = f"`{found.origin.module}`"
    elif report.verdict == "clean":
        text = f"only rounding, {error:{'.1%' if error >= 1e-3 else '.0e'}}"
    else:
        text = report.verdict
    return text if is_right else f"WRONG: {text}"


def main() -> int:
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    parser.add_argument("--reports", action="store_true", help="print each report")
    options, misses = parser.parse_args(), 0
    recorder = recording.Recorder(__file__, options.results, recording.torch_device("cpu"), "torch", "transformers")
    planted = []
    for name, module, run in (*smol_cases(), *t5_cases()):
        if options.only in name:
            start, report = time.monotonic(), run()
            found = next((each for each in report.findings if each.difference), None)
            is_right = bool(found and module in (found.origin.module or "")) if module else report.verdict == "clean"
            misses += not is_right
            assert report.comparison is not None
            error = max((each.error for each in report.comparison.compared), default=float("nan"))
            text = result(report, found, error, is_right)
            print(f"  {name}: {text} ({report.comparison.runs} runs, {time.monotonic() - start:.0f} s)", flush=True)
            if name.startswith(PLANTED):
                planted.append(is_right)
            else:
                recorder.row("models", {"comparison": name, "result": text})
            if options.reports or not is_right:
                print(report)
    if planted and options.only in PLANTED:
        score = f"that layer's module, {sum(planted)} of {len(planted)}"
        recorder.row("models", {"comparison": PLANTED, "result": score})
    return misses


if __name__ == "__main__":
    raise SystemExit(main())
