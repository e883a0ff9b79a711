"""Silero's voice detector scores two seconds of a rising tone in chunks, and carries its state between them."""

import numpy as np
import torch
from silero_vad import load_silero_vad

seconds = torch.arange(32000) / 16000
audio = torch.sin(2 * torch.pi * 150 * seconds * (1 + seconds))
np.savez("results.npz", speech=load_silero_vad(onnx=True).audio_forward(audio, 16000))
