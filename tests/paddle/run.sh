#!/usr/bin/env bash
# Builds integrations/paddle over the library in build/, and tests it inside Paddle for the CPU.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../../scripts/setup.sh"

environment=$deps/paddle
if [[ ! -x $environment/bin/pytest ]]; then
  make_venv "$environment"
  install_into "$environment" paddlepaddle 'setuptools>=70.1' pytest # The first that builds wheels by itself.
fi
install_into "$environment" --no-build-isolation --no-deps --force-reinstall "$checkout/integrations/paddle"
"$environment/bin/pytest" -q -rs "$checkout/tests/paddle"
