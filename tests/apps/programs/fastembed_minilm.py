"""fastembed embeds sentences in batches."""

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub.constants import HF_HUB_CACHE

NAME = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=NAME), dim=384)
texts = [f"The cat is {'very ' * count}tired." for count in range(10)]
np.savez("results.npz", embeddings=list(TextEmbedding(NAME, cache_dir=HF_HUB_CACHE).embed(texts, batch_size=4)))
