#pragma once

#include <boost/program_options.hpp>
#include <string>
#include <vector>

#include "integrations/command/commands.h"
#include "integrations/flags.h"

// What the subcommands share in reading their arguments.
namespace tessera::command {

class Options {
 public:
  /// `usage` is the text above the options in --help.
  explicit Options(const std::string& usage);

  po::options_description_easy_init add() { return described_.add_options(); }
  po::options_description& described() { return described_; }
  /// Declares the repeatable --set.
  void add_assignments(std::vector<std::string>& assignments);
  /// Lets one argument without a name stand for that option.
  void add_positional(const char* name) { positional_.add(name, 1); }

  /// Stores the values. Returns false if it printed the help instead.
  bool parse(const Arguments& arguments);
  /// The same for arguments that end with "--" and a `program`.
  bool parse(const Arguments& arguments, Arguments& program);
  bool given(const std::string& name) const { return values_.count(name) != 0; }
  std::string text(const std::string& name) const { return values_[name].as<std::string>(); }

 private:
  po::options_description described_;
  po::positional_options_description positional_;
  po::variables_map values_;
};

/// An option whose default, which --help shows, is what `value` holds now.
template <class T>
po::typed_value<T>* defaulted(T& value, const char* name) {
  return po::value(&value)->default_value(value)->value_name(name);
}

}  // namespace tessera::command
