"""Five real models are quantized with no options, and do their usual jobs in their usual libraries."""

import shutil

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
garfish_torch = pytest.importorskip("garfish.torch")


@pytest.fixture
def quantized(garfish, tmp_path, monkeypatch):
    def quantize(name):
        try:
            folder = hub.snapshot_download(
                name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
            )
        except OSError as error:
            pytest.skip(f"cannot get {name}: {error}")
        garfish("quantize", folder, "-o", tmp_path / "model")
        return str(tmp_path / "model")

    monkeypatch.setattr(garfish_torch.GarfishConfig, "default", None)  # This undoes the patch afterwards.
    garfish_torch.patch_transformers()
    yield quantize
    shutil.rmtree(tmp_path)


def assert_runs_on_garfish(model):
    assert any(isinstance(module, garfish_torch.Linear) for module in model.modules())


def test_gpt2_continues_text(quantized):
    write = transformers.pipeline("text-generation", quantized("openai-community/gpt2"), device="cpu")
    assert_runs_on_garfish(write.model)
    (result,) = write("Monday, Tuesday, Wednesday,", max_new_tokens=4, do_sample=False)
    assert "Thursday, Friday" in result["generated_text"]


def test_bert_fills_a_mask(quantized):
    fill = transformers.pipeline("fill-mask", quantized("google-bert/bert-base-uncased"), device="cpu")
    assert_runs_on_garfish(fill.model)
    assert fill("The capital of France is [MASK].")[0]["token_str"] == "paris"


def test_flan_t5_translates_in_float16(quantized):
    folder = quantized("google/flan-t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float16, device_map="cpu")
    assert_runs_on_garfish(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    assert "Das Haus ist" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0])


def test_minilm_embeds_sentences(quantized, monkeypatch):
    pytest.importorskip("compressed_tensors")
    encoder_of = pytest.importorskip("sentence_transformers").SentenceTransformer
    folder = quantized("sentence-transformers/all-MiniLM-L6-v2")
    encoder = encoder_of(folder, device="cpu")
    assert_runs_on_garfish(encoder)
    sentences = ["A man is eating food.", "Someone is having a meal.", "The stock market fell sharply."]
    found = encoder.encode(sentences, convert_to_tensor=True).float()
    assert found[0] @ found[1] > found[0] @ found[2] + 0.3
    monkeypatch.setattr(garfish_torch.GarfishConfig, "default", None)  # transformers' own loader must agree.
    expected = encoder_of(folder, device="cpu").encode(sentences, convert_to_tensor=True)
    assert torch.cosine_similarity(found, expected).min() > 0.999


def test_smolvlm_sees_a_colour(quantized):
    image = pytest.importorskip("PIL.Image").new("RGB", (64, 64), "red")
    folder = quantized("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, device_map="cpu")
    assert_runs_on_garfish(model)
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What color is this image?"}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = model.generate(**prompt.to(model.dtype), max_new_tokens=10, do_sample=False)
    assert "red" in processor.decode(tokens[0, prompt.input_ids.shape[1] :]).lower()
