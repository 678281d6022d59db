"""The core of an embedding server: MiniLM on batches whose size and length change with every request.

The model is compiled once, and timed beside eager PyTorch. It needs `transformers`, and downloads 90 MB.
"""

import random
import time

import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I reset my password?",
    "The parcel was left at the wrong door, and nobody at the depot can tell me where it is now.",
    "Opening hours",
    "Is there a vegetarian option on the evening menu?",
    "After the last update the screen stays black whenever the laptop wakes from sleep with a second monitor attached.",
]


class Embedder(torch.nn.Module):
    """Gives each text a unit vector: the mean of its tokens' states."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        states = self.encoder(ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask.unsqueeze(-1)).sum(1), dim=-1)


def compiled(embedder):
    """Returns the function that serves a request. Torch compiles once more for a batch of one text."""
    return torch.no_grad()(torch.compile(embedder, backend="openpto", dynamic=True, options={"freeze": True}))


def requests(count):
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    for _ in range(count):
        texts = [" ".join(rng.choices(SENTENCES, k=rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2, 3, 8, 16]))]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        yield batch["input_ids"], batch["attention_mask"]


def serve_all(serve, batches):
    began = time.perf_counter()
    return [serve(*batch) for batch in batches], time.perf_counter() - began


def main():
    embedder, batches = Embedder(transformers.AutoModel.from_pretrained(MODEL)).eval(), list(requests(100))
    servers = {"eager": torch.no_grad()(embedder), "OpenPTO": compiled(embedder)}
    print(f"compiled in {serve_all(servers['OpenPTO'], batches)[1]:.0f} s")
    (want, eager), (got, ours) = (serve_all(serve, batches) for serve in servers.values())
    torch.testing.assert_close(got, want, atol=1e-5, rtol=0)
    sizes = len({ids.shape for ids, _ in batches})
    print(f"{len(batches)} requests of {sizes} shapes: eager {eager:.2f} s, OpenPTO {ours:.2f} s ({eager / ours:.1f}x)")


if __name__ == "__main__":
    main()
