"""From a text file, a paragraph a line, to a saved transformers model that needs none of our code.

python examples/text_to_model.py corpus.txt my-model
"""

import sys
from pathlib import Path

import torch
import transformers

import lexicon

END, CONTEXT = "<|end|>", 128


def main(path: str, out: str) -> None:
    paragraphs = [line for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    stock = lexicon.train_tokenizer(paragraphs, special_tokens=[END])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=stock, eos_token=END, pad_token=END)
    stream = [i for ids in tokenizer(paragraphs)["input_ids"] for i in [*ids, tokenizer.eos_token_id]]
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(stream).unfold(0, CONTEXT, CONTEXT)]

    sizes = dict(hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2)
    ids = dict(vocab_size=len(tokenizer), bos_token_id=tokenizer.eos_token_id, eos_token_id=tokenizer.eos_token_id)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes, **ids))

    lexicon.attach(model, tokenizer)
    optimizer = torch.optim.AdamW(lexicon.parameter_groups(model, lr=4e-3), weight_decay=0.1)
    arguments = transformers.TrainingArguments(out, num_train_epochs=3, warmup_steps=20, save_strategy="no")
    transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
    lexicon.fold(model)

    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
