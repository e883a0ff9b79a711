"""What every driver's compiler shares with the compile job: model files, target specs and the ONNX parser."""
