"""Two small networks on random data, for the rows that time AdamW. Neither has buffers or dropout."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lagrad.problems import Supervised

EXAMPLES = 2048
TOKENS, CONTEXT, WIDTH = 256, 64, 128


def convolutional() -> Supervised:
    """Two convolutions and three linear layers on 3 x 32 x 32 images, in batches of 32."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        stages = [(nn.Conv2d(i, o, 5), nn.ReLU(), nn.MaxPool2d(2)) for i, o in ((3, 6), (6, 16))]
        head = nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        data = torch.randn(EXAMPLES, 3, 32, 32), torch.randint(10, (EXAMPLES,))
    return Supervised(nn.Sequential(*stages[0], *stages[1], *head), cross_entropy, data, 32)


def transformer() -> Supervised:
    """A causal language model of two layers, in batches of 8 sequences."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model, text = _LanguageModel(), torch.randint(TOKENS, (EXAMPLES, CONTEXT + 1))
    return Supervised(model, _next_token_loss, (text[:, :-1].clone(), text[:, 1:].clone()), 8)


class _LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def _next_token_loss(logits: Tensor, following: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), following.flatten())
