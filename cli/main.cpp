#include "program.hpp"

int main(int count, char** values) {
  return garfish::cli::run_program(count, values, garfish::cli::Host());
}
