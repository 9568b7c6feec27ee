"""The processes that import torch: the warm parent, the judge, and the builders and runners of candidates."""
