#include "commands.hpp"
#include "terminal.hpp"

namespace garfish::cli {

void execute(const InfoCommand& /*command*/, Device device) {
  Table table("<<<", {"Garfish", version()});
  for (const Component& component : components()) {
    table.add({component.name, component.available ? "yes" : "no", component.detail});
  }
  table.print();
  announce(device);
}

}  // namespace garfish::cli
