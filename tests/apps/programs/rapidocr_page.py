"""RapidOCR finds, turns and reads lines of text, with the three models in its wheel."""

import numpy as np
from PIL import Image, ImageDraw
from rapidocr import RapidOCR

page = Image.new("RGB", (640, 480), "white")
ImageDraw.Draw(page).text((30, 30), "A cat sits on the mat.\nInvoice 2048", fill="black", font_size=40, spacing=40)
result = RapidOCR()(page)
np.savez("results.npz", texts=result.txts, boxes=result.boxes, scores=result.scores)
