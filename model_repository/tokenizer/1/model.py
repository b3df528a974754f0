from headrace.triton_models.tokenizer import TokenizerModel

TritonPythonModel = TokenizerModel
