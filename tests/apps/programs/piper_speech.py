"""Piper speaks two sentences. Its voice has random operators, so the program seeds them."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from piper import PiperVoice

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
onnxruntime.set_seed(7)
voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")))
first, second = voice.synthesize("A cat sits on the mat. It is very tired.")
np.savez("results.npz", first=first.audio_float_array, second=second.audio_float_array)
