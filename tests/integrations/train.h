#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "tests/integrations/command.h"

namespace tessera::command_test {

inline std::string repeated(const std::string& piece, int times) {
  std::string text;
  for (int i = 0; i < times; ++i) text += piece;
  return text;
}

class Train : public CommandTest {
 protected:
  using Changes = std::map<std::string, std::string>;

  void SetUp() override {
    CommandTest::SetUp();
    write("config.json", R"({"train_batch_size": 12, "gradient_clipping": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-6}}})");
    write("text.txt", repeated("the quick brown fox\njumps over the lazy dog\n", 20));
  }

  /// The arguments of a tiny run, with some options changed and some config keys set.
  static Words arguments(Changes options, const Words& assignments = {}) {
    options.insert({{"config", "config.json"},
                    {"data", "text.txt"},
                    {"output", "out"},
                    {"steps", "5"},
                    {"seq-len", "8"},
                    {"model", "gpt:layers=2,width=16,heads=2"}});
    Words words = {"train"};
    for (const auto& [name, value] : options) words.insert(words.end(), {"--" + name, value});
    for (const std::string& assignment : assignments)
      words.insert(words.end(), {"--set", assignment});
    return words;
  }

  /// A new run, in place of any earlier one.
  Outcome train(const Changes& options = {}, const Words& assignments = {}) {
    remove_all(path("out"));
    Outcome outcome = run(arguments(options, assignments));
    EXPECT_EQ(outcome.status, 0) << outcome;
    return outcome;
  }

  Outcome run_with(const Words& switches, const Changes& options = {},
                   const Words& assignments = {}) {
    Words words = arguments(options, assignments);
    words.insert(words.end(), switches.begin(), switches.end());
    return run(words);
  }

  std::vector<nlohmann::ordered_json> metrics() const {
    std::vector<nlohmann::ordered_json> lines;
    std::istringstream file(read("out/metrics.jsonl"));
    for (std::string line; std::getline(file, line);)
      lines.push_back(nlohmann::ordered_json::parse(line));
    return lines;
  }

  std::vector<double> column(const std::string& key) const {
    std::vector<double> values;
    for (const nlohmann::ordered_json& line : metrics())
      values.push_back(line.at(key).get<double>());
    return values;
  }
};

}  // namespace tessera::command_test
