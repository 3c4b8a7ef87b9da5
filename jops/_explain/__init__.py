"""`jops.explain`: a strided layout as text and as a picture."""
