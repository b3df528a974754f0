from headrace.triton_models.unary import UnaryModel

TritonPythonModel = UnaryModel
