#include "tests/models/tiny.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;

TEST(AnAdapter, IsSavedAloneAndLoadsOnItsBase) {
  for (const char* base : {kTinyLlama, kTinyGpt2}) {
    const TinyFolder tiny(base);
    const fs::path saved = TemporaryFolder::shared().path() / "adapter";
    const auto model =
        from_pretrained(tiny.path(), {.lora = LoraOptions{.rank = 2, .alpha = 3, .dropout = 0.5}});
    Engine engine = Mode{.stage = 3}.engine(model, {"optimizer.params.lr=0.1"});
    const at::Tensor tokens = some_tokens(2, 9);
    engine.backward(engine.forward([&] { return model->loss(tokens, tokens); }));
    engine.step();
    save_adapter(engine, saved);
    const auto logits = [&] { return engine.forward([&] { return model->forward(tokens); }); };
    EXPECT_FALSE(near(logits(), logits())) << "the dropout has no effect";
    model->eval();

    const auto loaded =
        from_pretrained(saved, {.dropout = false, .deferred = false, .base = tiny.path()});
    EXPECT_TRUE(near(loaded->forward(tokens), logits()));
    EXPECT_FALSE(near(tiny.plain()->forward(tokens), logits(), 1e-2));
    for (const auto& item : loaded->named_parameters()) {
      EXPECT_EQ(item->requires_grad(), item.key().find("lora_") != std::string::npos);
    }
    // It names rank 0's folder.
    EXPECT_TRUE(identical(Mode{.stage = 3}.engine(from_pretrained(saved)).state_dict(),
                          engine.state_dict()));
    EXPECT_THAT(refusal([&] { from_pretrained(saved, {.lora = LoraOptions{}}); }),
                HasSubstr("an adapter already"));
    EXPECT_THAT(refusal<Error>([&] { save_pretrained(engine, saved); }),
                HasSubstr("loads as their sum"));
    engine.unfreeze({"*.0.*"});
    EXPECT_THAT(refusal([&] { save_adapter(engine, saved); }), HasSubstr("trains too"));
    engine.world().barrier();
  }
}

TEST(AnExportedFolder, HasEveryTokenizerAndTemplateFileOfItsSource) {
  const TinyFolder tiny(kTinyLlama);
  const fs::path saved = TemporaryFolder::shared().path() / "model";
  const std::array names = {"additional_chat_templates/tool_use.jinja", "tekken.json",
                            "tokenizer.model.v3"};
  fs::create_directory(tiny.path() / "additional_chat_templates");
  for (const char* name : names) std::ofstream(tiny.path() / name) << "text";
  for (const bool has_them : {true, false}) {
    Engine engine = Mode().engine(from_pretrained(tiny.path()));
    save_pretrained(engine, saved);
    for (const char* name : names) {
      EXPECT_EQ(exists(saved / name), has_them) << name;
      fs::remove(tiny.path() / name);
    }
  }
}

}  // namespace
}  // namespace tessera::testing
