"""sentence-transformers, transformers and SetFit. Arguments: a subcommand, then its arguments."""

import csv
import json
import sys
import time

import numpy as np
import torch


def read_column(path: str, name: str) -> list[str]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def measure_throughput(
    repository: str, prefix: str, table_path: str, max_tokens: str, output_path: str
) -> float:
    """Return texts/s at the library's defaults except `max_tokens`; save the embeddings."""
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(repository), read_column(table_path, "text")
    model.max_seq_length = int(max_tokens)
    model.encode(texts[:32])
    start = time.perf_counter()
    np.save(output_path, model.encode([f"{prefix} {text}".strip() for text in texts]))
    return len(texts) / (time.perf_counter() - start)


def compute_gradients(repository: str, input_path: str, output_path: str) -> float:
    """Return the loss of a cosine head on the mean token, without dropout; save the gradients."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(repository).eval()
    token_ids, kernel, labels = map(torch.from_numpy, np.load(input_path).values())
    mask = (token_ids >= 0).float()
    states = model(token_ids.clamp(0).long(), attention_mask=mask).last_hidden_state
    pooled = torch.nn.functional.normalize((states * mask[..., None]).sum(1))
    loss = torch.nn.functional.cross_entropy(pooled @ kernel, labels)
    loss.backward()
    np.savez(
        output_path,
        **{
            name: parameter.grad.numpy()
            for name, parameter in model.named_parameters()
            if parameter.grad is not None
        },
    )
    return loss.item()


def train_setfit(repository: str, prefix: str, directory: str, seed: str) -> float:
    """Train with SetFit's defaults, predict the pool, and return the test accuracy."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    def read_texts(name: str) -> list[str]:
        return [
            f"{prefix} {text}".strip() for text in read_column(f"{directory}/{name}.csv", "text")
        ]

    labels = read_column(f"{directory}/labeled.csv", "label")
    model = SetFitModel.from_pretrained(repository)
    model.model_body.max_seq_length = 256
    arguments = TrainingArguments(
        f"{directory}/setfit", seed=int(seed), save_strategy="no", report_to="none"
    )
    data = Dataset.from_dict({"text": read_texts("labeled"), "label": labels})
    Trainer(model=model, args=arguments, train_dataset=data).train()
    model.predict(read_texts("unlabeled"))
    return float(
        np.mean(
            np.array(model.predict(read_texts("test")))
            == read_column(f"{directory}/test.csv", "label")
        )
    )


if __name__ == "__main__":
    subcommands = {
        "encode": measure_throughput,
        "gradients": compute_gradients,
        "setfit": train_setfit,
    }
    print("\n" + json.dumps(subcommands[sys.argv[1]](*sys.argv[2:])))
