// Just enough of cuDNN for an LSTM in one direction. Nothing is computed.

#include <algorithm>
#include <vector>

#include "tests/cuda_mock/mock.h"
#include "tests/cuda_mock/stubs.h"

namespace {

struct Tensor {
  int type = 0;
  std::vector<int> sizes;
};

struct Rnn {
  size_t element_bytes() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }
  int inputs_of(int layer) const { return layer == 0 ? inputs : hidden; }

  /// All layers' matrices come first, and then their biases.
  size_t matrices_before(int layer) const {
    size_t numel = 0;
    for (int each = 0; each < layer; ++each) numel += 4UL * hidden * (inputs_of(each) + hidden);
    return numel;
  }

  int type, inputs, hidden, layers;
};

int ran(const char* name) {
  const mock::Lock lock;
  mock::count(name);
  return 0;
}

}  // namespace

extern "C" {

int cudnnCreate(void** made) { return *made = &mock::handle, 0; }
int cudnnCreateDropoutDescriptor(void** made) { return *made = &mock::handle, 0; }
int cudnnCreateRNNDataDescriptor(void** made) { return *made = &mock::handle, 0; }
int cudnnCreateRNNDescriptor(Rnn** made) { return *made = new Rnn, 0; }
int cudnnCreateTensorDescriptor(Tensor** made) { return *made = new Tensor, 0; }
int cudnnDestroyDropoutDescriptor() { return 0; }
int cudnnDestroyRNNDataDescriptor() { return 0; }
int cudnnDestroyRNNDescriptor(Rnn* rnn) { return delete rnn, 0; }
int cudnnDestroyTensorDescriptor(Tensor* tensor) { return delete tensor, 0; }
int cudnnSetStream() { return 0; }
int cudnnSetDropoutDescriptor() { return 0; }
int cudnnRestoreDropoutDescriptor() { return 0; }
int cudnnSetRNNDataDescriptor() { return 0; }
int cudnnRNNForward() { return ran("cudnn.forward"); }
int cudnnRNNBackwardData_v8() { return ran("cudnn.backward"); }
int cudnnRNNBackwardWeights_v8() { return ran("cudnn.weights"); }

int cudnnSetTensorNdDescriptor(Tensor* tensor, int type, int dims, const int* sizes, const int*) {
  *tensor = {type, {sizes, sizes + dims}};
  return 0;
}

int cudnnGetTensorNdDescriptor(Tensor* tensor, int, int* type, int* dims, int* sizes,
                               int* strides) {
  *type = tensor->type;
  *dims = tensor->sizes.size();
  std::ranges::copy(tensor->sizes, sizes);
  std::fill_n(strides, *dims, 1);
  return 0;
}

int cudnnSetRNNDescriptor_v8(Rnn* rnn, int, int, int, int, int, int type, int, int, int inputs,
                             int hidden, int, int layers) {
  *rnn = {type, inputs, hidden, layers};
  return 0;
}

int cudnnGetRNNWeightSpaceSize(void*, Rnn* rnn, size_t* bytes) {
  *bytes =
      (rnn->matrices_before(rnn->layers) + 8UL * rnn->hidden * rnn->layers) * rnn->element_bytes();
  return 0;
}

/// Of a layer's 8 matrices, the first 4 take its input and the others its state.
int cudnnGetRNNWeightParams(void*, Rnn* rnn, int layer, size_t, char* space, int index,
                            Tensor* matrix, void** matrix_data, Tensor* bias, void** bias_data) {
  const int inputs = rnn->inputs_of(layer), hidden = rnn->hidden;
  if (matrix != nullptr) {
    const size_t columns_before = std::min(index, 4) * inputs + std::max(index - 4, 0) * hidden;
    *matrix = {rnn->type, {1, hidden, index < 4 ? inputs : hidden}};
    *matrix_data =
        space + (rnn->matrices_before(layer) + columns_before * hidden) * rnn->element_bytes();
  }
  if (bias != nullptr) {
    const size_t before = rnn->matrices_before(rnn->layers) + (8UL * layer + index) * hidden;
    *bias = {rnn->type, {1, hidden, 1}};
    *bias_data = space + before * rnn->element_bytes();
  }
  return 0;
}

int cudnnGetRNNTempSpaceSizes(void*, void*, int, void*, size_t* work, size_t* reserve) {
  if (work != nullptr) *work = 256;
  if (reserve != nullptr) *reserve = 256;
  return 0;
}

}  // extern "C"
