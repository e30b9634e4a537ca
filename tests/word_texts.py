"""A tokenizer of 100 words for small models, and seeded texts in them."""

import random

import tokenizers
import transformers

WORDS = [f"w{number}" for number in range(97)]


def text_of(words, vocabulary=WORDS):
    return " ".join(random.Random(0).choices(vocabulary, k=words))


def save_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained(folder)
