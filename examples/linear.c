// Quantizes a matrix to 4 bits and multiplies by it, from C, on the GPU if there is one.

#include <garfish/garfish.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { tokens = 2, outputs = 64, inputs = 256 };

static const garfish_device cpu_device = {GARFISH_DEVICE_CPU, 0};

static void check(garfish_status status) {
  if (status == GARFISH_OK) return;
  fprintf(stderr, "error: %s\n", garfish_last_error());
  exit(EXIT_FAILURE);
}

static garfish_linear* make_layer(const float* dense, garfish_device device) {
  const garfish_matrix matrix = garfish_matrix_of(dense, GARFISH_DTYPE_F32, outputs, inputs, cpu_device);
  const garfish_scheme scheme = {.weight_type = GARFISH_WEIGHT_INT4, .group_size = 128};
  garfish_weights* weights = NULL;
  garfish_linear* layer = NULL;
  check(garfish_quantize(&matrix, &scheme, GARFISH_METHOD_ABSMAX, NULL, &weights));
  check(garfish_linear_create(weights, GARFISH_DTYPE_BF16, device, NULL, &layer));
  garfish_weights_destroy(weights);
  return layer;
}

// An engine keeps its activations on the device in 16 bits. This takes them there and back.
static void run(const garfish_linear* layer, garfish_device device, const float* x, float* y) {
  uint16_t x_bits[tokens * inputs];
  uint16_t y_bits[tokens * outputs];
  size_t workspace_size = 0;
  garfish_buffer* x_buffer = NULL;
  garfish_buffer* y_buffer = NULL;
  garfish_buffer* workspace = NULL;
  check(garfish_linear_workspace_size(layer, tokens, &workspace_size));
  check(garfish_buffer_create(sizeof x_bits, device, &x_buffer));
  check(garfish_buffer_create(sizeof y_bits, device, &y_buffer));
  check(garfish_buffer_create(workspace_size, device, &workspace));

  const garfish_dtype bf16 = GARFISH_DTYPE_BF16;
  const garfish_matrix x_wide = garfish_matrix_of(x, GARFISH_DTYPE_F32, tokens, inputs, cpu_device);
  const garfish_matrix x_host = garfish_matrix_of(x_bits, bf16, tokens, inputs, cpu_device);
  const garfish_matrix x_device =
      garfish_matrix_of(garfish_buffer_data(x_buffer), bf16, tokens, inputs, device);
  const garfish_matrix y_device =
      garfish_matrix_of(garfish_buffer_data(y_buffer), bf16, tokens, outputs, device);
  const garfish_matrix y_host = garfish_matrix_of(y_bits, bf16, tokens, outputs, cpu_device);
  const garfish_matrix y_wide = garfish_matrix_of(y, GARFISH_DTYPE_F32, tokens, outputs, cpu_device);

  check(garfish_convert(&x_wide, &x_host, NULL));
  check(garfish_copy(x_device.data, device, x_bits, cpu_device, sizeof x_bits, NULL));
  check(garfish_linear_forward(layer, &x_device, &y_device, garfish_buffer_data(workspace), workspace_size,
                               NULL, NULL));
  check(garfish_copy(y_bits, cpu_device, y_device.data, device, sizeof y_bits, NULL));
  check(garfish_convert(&y_host, &y_wide, NULL));

  garfish_buffer_destroy(workspace);
  garfish_buffer_destroy(y_buffer);
  garfish_buffer_destroy(x_buffer);
}

static float sample_value(int index) {
  return (float)(index % 2001 * 757 % 2001 - 1000) / 1000;
}

int main(void) {
  static float dense[outputs * inputs];
  float x[tokens * inputs];
  float y[tokens * outputs];
  for (int i = 0; i < outputs * inputs; ++i) dense[i] = sample_value(i);
  for (int i = 0; i < tokens * inputs; ++i) x[i] = sample_value(i);

  garfish_device device = cpu_device;
  check(garfish_preferred_device(&device));
  garfish_linear* layer = make_layer(dense, device);
  run(layer, device, x, y);
  garfish_linear_destroy(layer);

  double noise = 0;
  double signal = 0;
  for (int m = 0; m < tokens; ++m) {
    for (int n = 0; n < outputs; ++n) {
      double exact = 0;
      for (int k = 0; k < inputs; ++k) exact += (double)x[m * inputs + k] * dense[n * inputs + k];
      noise += pow(y[m * outputs + n] - exact, 2);
      signal += pow(exact, 2);
    }
  }
  // Rounding uniform weights to 15 levels changes them, and so the outputs, by about 7%.
  const double error = sqrt(noise / signal);
  printf("Garfish %s on the %s: 4-bit outputs are within %.1f%% of the dense ones\n", garfish_version(),
         device.type == GARFISH_DEVICE_CUDA ? "GPU" : "CPU", 100 * error);
  return error < 0.1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
