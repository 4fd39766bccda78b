"""ONNX graphs: schemas, shapes, building, loading and saving."""
