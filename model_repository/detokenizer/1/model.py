from headrace.triton_models.detokenizer import DetokenizerModel

TritonPythonModel = DetokenizerModel
