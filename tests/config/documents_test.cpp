#include "tests/config/documents.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "engine/config/key.h"
#include "engine/config/values.h"
#include "tests/config/support.h"

namespace tessera::config {
namespace {

std::string document(const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(TESSERA_DOCS "/" + name).rdbuf();
  return text.str();
}

void expect_current(const std::string& name, const std::string& generated) {
  if (std::getenv("TESSERA_UPDATE_DOCS") != nullptr) {
    std::ofstream(TESSERA_DOCS "/" + name) << generated;
  }
  EXPECT_TRUE(document(name) == generated)
      << "docs/" << name << " is stale. Regenerate it with:\n"
      << "  ./dev build config_test && TESSERA_UPDATE_DOCS=1 build/bin/config_test";
}

void collect_keys(const Key& key, std::vector<const Key*>& keys) {
  keys.push_back(&key);
  for (const Key& child : key.children) collect_keys(child, keys);
  for (const Key& variant : key.variants) collect_keys(variant, keys);
}

std::vector<const Key*> declared_keys() {
  std::vector<const Key*> keys;
  collect_keys(root_key(), keys);
  return keys;
}

TEST(Documents, TheReferenceIsCurrent) { expect_current("config-reference.md", reference_page()); }

TEST(Documents, TheSchemaIsCurrent) {
  expect_current("config.schema.json", json_schema());
  EXPECT_TRUE(nlohmann::json::accept(json_schema()));
}

TEST(Documents, TheReferenceLeavesNoKeyOut) {
  const std::string page = reference_page();
  for (const Key* key : declared_keys()) {
    if (!key->children.empty()) continue;
    EXPECT_NE(page.find('`' + key->name + '`'), std::string::npos) << key->name;
  }
}

TEST(Documents, TheManualsExampleIsValidWithoutARemark) {
  const std::string manual = document("config.md");
  const size_t start = manual.find('\n', manual.find("```json"));
  const auto example = Config::from_string(manual.substr(start, manual.find("```", start) - start));
  EXPECT_THAT(resolve(example, {.world_size = 2}).remarks, IsEmpty());
}

TEST(Declarations, EveryDefaultFitsItsKeyAndNoNameIsTakenTwice) {
  for (const Key* key : declared_keys()) {
    EXPECT_TRUE(key->fallback.is_null() || canonical_value(*key, key->fallback)) << key->name;
    for (const Key& child : key->children) {
      for (const std::string& name : child.spellings()) EXPECT_EQ(key->child(name), &child) << name;
    }
  }
}

}  // namespace
}  // namespace tessera::config
