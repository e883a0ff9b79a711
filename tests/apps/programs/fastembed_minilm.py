"""fastembed embeds sentences in batches."""

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download
from huggingface_hub.constants import HF_HUB_CACHE

NAME = "Xenova/all-MiniLM-L6-v2"
for file in ("tokenizer.json", "tokenizer_config.json"):  # fastembed fetches nothing if the weights are in the cache.
    hf_hub_download(NAME, file)
TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=NAME), dim=384)
texts = [f"The cat is {'very ' * count}tired." for count in range(10)]
np.savez("results.npz", embeddings=list(TextEmbedding(NAME, cache_dir=HF_HUB_CACHE).embed(texts, batch_size=4)))
