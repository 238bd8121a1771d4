"""Real models from Hugging Face, in float16 and under the Trainer."""

import pytest
import torch
import transformers

import tensorsan as ts
from tracing import clean

pytestmark = pytest.mark.one_hook

OVERFLOWING = "encoder.block.6.layer.1.DenseReluDense.wo"


def load(name, way):
    kind = transformers.AutoModelForCausalLM if "gpt" in name else transformers.AutoModelForSeq2SeqLM
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name).eval()
    batch = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    labels = batch.input_ids if "gpt" in name else tokenizer("Das Haus ist wunderbar.", return_tensors="pt").input_ids
    return model.half() if way == "half" else model, batch, labels


def precision(way):
    return torch.autocast("cpu", torch.float16, enabled=way == "autocast")


@pytest.mark.parametrize(("way", "cause"), [("autocast", "overflow"), ("half", "absorbed_overflow")])
def test_flan_t5_overflows_in_float16(way, cause):
    model, batch, labels = load("google/flan-t5-small", way)
    with pytest.raises(ts.NumericsError) as raised, ts.trace(), torch.no_grad(), precision(way):
        model(**batch, labels=labels).loss.item()
    finding = raised.value.report.findings[0]
    assert (finding.origin.module, finding.origin.op, finding.cause) == (OVERFLOWING, "aten.mm", cause)
    assert finding.origin.file == __file__


def test_the_module_has_its_whole_name_under_generate():
    model, batch, _ = load("google/flan-t5-small", "autocast")
    with precision("autocast"):
        report = ts.locate(model.generate, kwargs={**batch, "max_new_tokens": 2})
    assert report.findings[0].origin.module == OVERFLOWING


@pytest.mark.parametrize("way", ["autocast", "half"])
@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_healthy_models_are_clean(name, way):
    def outputs():
        torch.manual_seed(0)
        with torch.no_grad(), precision(way):
            searches = {}, {"num_beams": 2}, {"do_sample": True, "top_p": 0.9}
            texts = [model.generate(**batch, max_new_tokens=2, **search).tolist() for search in searches]
            return model(**batch, labels=labels).loss.item(), texts

    model, batch, labels = load(name, way)
    with clean():
        traced = outputs()
    assert traced == outputs()


def train(folder, poisoned=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    rows = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(50, (8, 12))]
    if poisoned:
        model.model.layers[1].mlp.act_fn.forward = torch.log
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, gradient_checkpointing=True, save_steps=2, report_to=[], disable_tqdm=True, **settings
    )
    return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss


def test_a_trainer_run(tmp_path):
    with clean():
        traced = train(tmp_path)
    assert traced == train(tmp_path)
    with pytest.raises(ts.NumericsError) as raised, ts.trace():
        train(tmp_path, poisoned=True)
    assert raised.value.report.findings[0].origin.module == "model.layers.1.mlp.act_fn"
