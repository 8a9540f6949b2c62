"""The land-cover test: does a map made from an upscaled image come nearer to one made from a sharp image?"""

from cubesr.landcover.comparison import compare
from cubesr.landcover.labels import CLASSES, UNLABELLED, open_labels, score
from cubesr.landcover.report import Report
from cubesr.landcover.segmentation import segment, train_segmenter

__all__ = ["CLASSES", "UNLABELLED", "Report", "compare", "open_labels", "score", "segment", "train_segmenter"]
