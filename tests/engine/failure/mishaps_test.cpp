// F43, and its siblings in the other collective calls.

#include <sys/resource.h>

#include <deque>

#include "integrations/launch/local_ranks.h"
#include "tests/engine/harness/forked.h"

namespace tessera::testing {
namespace {

/// Where one rank has its mishap. `shard` is the part of a save that writes the rank's file.
enum class Site { initialize, forward, backward, step, gathered, save, shard, load };
constexpr std::array kSites = {Site::initialize, Site::forward, Site::backward, Site::step,
                               Site::gathered,   Site::save,    Site::shard,    Site::load};

const std::vector<Mode> kMishapModes = {{.stage = 0},
                                        {.stage = 1, .offload = Offload::nvme},
                                        {.stage = 2, .offload = Offload::cpu, .place = Place::late},
                                        {.stage = 3}};

/// The call in which the other ranks wait.
std::string call_at(Site site, const Mode& mode) {
  if (site == Site::forward && mode.stage < 3) site = Site::backward;
  constexpr std::array kCalls = {
      "initialize",    "forward",         "backward",        "step",
      "with_gathered", "save_checkpoint", "save_checkpoint", "load_checkpoint"};
  return std::string("Engine::") + kCalls.at(static_cast<size_t>(site));
}

/// Past this limit, a write raises SIGXFSZ and fails.
void limit_files_to(rlim_t bytes) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  limit.rlim_cur = std::min(bytes, limit.rlim_max);
  setrlimit(RLIMIT_FSIZE, &limit);
}

/// It is spread, so that every rank steps it.
struct HookedAdamW : torch::optim::AdamW, PerTensorOptimizer {
  HookedAdamW(const Groups& groups, std::function<void()> hook)
      : AdamW(groups, gentle_adamw()), before_step(std::move(hook)) {}
  at::Tensor step(LossClosure closure) override {
    before_step();
    return AdamW::step(closure);
  }
  std::function<void()> before_step;
};

/// A run that has trained up to the call that holds its site.
class Doomed {
 public:
  Doomed(const Mode& mode, Site site, std::filesystem::path folder)
      : mode_(mode), site_(site), folder_(std::move(folder)) {
    model_->route = [this](Mlp& net, const at::Tensor& x, const Batch& /*batch*/) {
      const at::Tensor hidden = net.layers[0](x).tanh();
      pass(Site::forward);
      hidden.register_hook([this](const at::Tensor& /*gradient*/) { pass(Site::backward); });
      return net.layers[2](net.layers[1](hidden).tanh()).tanh();
    };
    if (site == Site::initialize) return;
    initialize();
    train(*engine_, *model_, 2);
    if (site == Site::step || site == Site::load) engine_->save_checkpoint(folder_);
    if (site == Site::step) run_batch(*engine_, *model_);
    if (site == Site::backward) {
      loss_ = engine_->forward([&] { return model_->loss(next_batch(*engine_)); });
    }
  }

  /// Makes that call. On `victim`, it runs `mishap` once at the site.
  void go(int victim, const std::function<void()>& mishap) {
    if (rank() == victim) mishap_ = mishap;
    if (site_ == Site::initialize) initialize();
    if (site_ == Site::forward) run_batch(*engine_, *model_);
    if (site_ == Site::backward) engine_->backward(loss_);
    if (site_ == Site::step) engine_->step();
    if (site_ == Site::gathered) engine_->with_gathered({"1"}, [&] { pass(Site::gathered); });
    if (site_ == Site::shard && mishap_) pass_at_the_next_write();
    if (site_ == Site::save || site_ == Site::shard) engine_->save_checkpoint(folder_);
    if (site_ == Site::load) engine_->load_checkpoint(folder_);
  }

  /// After an exception in `go`, does what the errors say, and expects that nothing was lost.
  void recover() {
    if (site_ == Site::initialize) initialize();
    if (site_ == Site::backward) {
      EXPECT_THAT(refusal([&] { engine_->step(); }), HasSubstr("call Engine::zero_grad"));
      engine_->zero_grad();
    }
    if (site_ == Site::step) expect_only_a_load_to_work();
    if (site_ == Site::step || site_ == Site::load) engine_->load_checkpoint(folder_);
    Reference reference(seeded<Mlp>(0));
    reference.train(engine_->global_steps());
    expect_parity(*engine_, *model_, reference, 2);
  }

 private:
  void pass(Site site) {
    if (site == site_ && mishap_) std::exchange(mishap_, {})();
  }

  void pass_at_the_next_write() {
    static Doomed* writer = nullptr;
    writer = this;
    signal(SIGXFSZ, [](int /*number*/) { writer->pass(Site::shard); });
    limit_files_to(100);
  }

  void initialize() {
    const auto factory = [this](const Groups& groups) -> OptimizerPtr {
      pass(Site::initialize);
      if (site_ != Site::step) return std::make_shared<torch::optim::AdamW>(groups, gentle_adamw());
      return std::make_shared<HookedAdamW>(groups, [this] { pass(Site::step); });
    };
    engine_.emplace(mode_.engine(model_, {"tessera.unit_size=1"}, {.optimizer = factory}));
    const auto save = [this] {
      pass(Site::save);
      return StateDict();
    };
    engine_->register_state("own",
                            {save, [this](const StateDict& /*saved*/) { pass(Site::load); }});
  }

  void expect_only_a_load_to_work() {
    const std::vector<std::function<void()>> calls = {
        [&] { engine_->forward([] {}); }, [&] { engine_->backward({}, {.weight = 0}); },
        [&] { engine_->step(); }, [&] { engine_->state_dict(); },
        [&] { engine_->save_checkpoint(folder_); }};
    for (const auto& call : calls) EXPECT_THAT(refusal(call), HasSubstr("an earlier step failed"));
  }

  Mode mode_;
  Site site_;
  std::filesystem::path folder_;
  std::function<void()> mishap_;
  std::shared_ptr<Mlp> model_ = seeded<Mlp>(0);
  std::optional<Engine> engine_;
  at::Tensor loss_;
};

/// The parameter tells whether the ranks use shared memory, or else TCP.
class ARank : public ::testing::TestWithParam<bool> {
 protected:
  /// Ranks that have connected. Their time-out is longer than `Forks` lets them live.
  struct Launch {
    Launch(int ranks, const std::function<void(const std::filesystem::path&)>& body)
        : forks(ranks, port.number(), [&] {
            World::from_environment({.shared_memory = GetParam()});
            body(folder.path());
          }) {}

    TemporaryFolder folder;
    ReservedPort port;
    Forks forks;
  };

  /// Runs every site in every mode on two new ranks, which take turns to be the victim. `check`
  /// runs on both, and the victim must end with `victims_status`.
  template <class Check>
  static void at_every_site(int victims_status, const Check& check) {
    for (const Site site : kSites) {
      const auto victim_in = [site](size_t mode) { return (static_cast<size_t>(site) + mode) % 2; };
      std::deque<Launch> launches;  // At once, since they mostly wait.
      for (const Mode& mode : kMishapModes) {
        const auto victim = static_cast<int>(victim_in(launches.size()));
        launches.emplace_back(2, [&](const std::filesystem::path& folder) {
          SCOPED_TRACE(c10::str("site ", static_cast<int>(site), ", ", mode.name()));
          Doomed run(mode, site, folder);
          check(run, victim, call_at(site, mode));
        });
      }
      for (size_t mode = 0; mode < launches.size(); ++mode) {
        std::vector<int> expected(2);
        expected[victim_in(mode)] = victims_status;
        EXPECT_EQ(launches[mode].forks.wait(), expected)
            << call_at(site, kMishapModes[mode]) << ", " << kMishapModes[mode].name();
      }
    }
  }
};

TEST_P(ARank, ThatThrowsIsNamedWithItsMessageAndAllCanGoOn) {
  const Launch launch(3, [](const std::filesystem::path& folder) {
    int cases = 0;
    for (const Mode& mode : kMishapModes) {
      for (const Site site : kSites) {
        // Such a forward is no collective call, and a shard that fails is a FileError.
        if ((site == Site::forward && mode.stage < 3) || site == Site::shard) continue;
        SCOPED_TRACE(c10::str("site ", static_cast<int>(site), ", ", mode.name()));
        const int victim = ++cases % 3;
        Doomed run(mode, site, folder / std::to_string(cases));
        const auto go = [&] { run.go(victim, [] { throw std::runtime_error("bad luck"); }); };
        if (rank() == victim) {
          EXPECT_THAT(refusal<std::exception>(go), HasSubstr("bad luck"));
        } else {
          EXPECT_THAT(refusal<PeerError>(go), AllOf(HasSubstr(call_at(site, mode)),
                                                    HasSubstr(c10::str("rank ", victim, " failed")),
                                                    HasSubstr("bad luck")));
        }
        run.recover();
      }
    }
  });
  EXPECT_THAT(launch.forks.wait(), ElementsAre(0, 0, 0));
}

TEST_P(ARank, ThatDiesIsNamedWithoutWaitingForTheTimeOut) {
  at_every_site(128 + SIGKILL, [](Doomed& run, int victim, const std::string& call) {
    EXPECT_THAT(refusal<PeerError>([&] { run.go(victim, [] { raise(SIGKILL); }); }),
                AllOf(HasSubstr(call), HasSubstr(c10::str("lost rank ", victim))));
  });
}

TEST_P(ARank, ThatStallsIsNamedAfterTheTimeOut) {
  at_every_site(128 + SIGKILL, [](Doomed& run, int victim, const std::string& call) {
    const World world = World::from_environment();
    const auto victims_process =
        static_cast<pid_t>(world.all_reduce(rank() == victim ? getpid() : 0));
    const auto stall = [] {
      while (true) pause();
    };
    if (rank() == victim) {
      try {
        run.go(victim, stall);
      } catch (const PeerError&) {
        stall();  // On a busy machine, the time-out may come before the site.
      }
    }
    World::from_environment({.timeout = std::chrono::milliseconds(250)});
    EXPECT_THAT(refusal<PeerError>([&] { run.go(victim, stall); }),
                AllOf(HasSubstr(call), HasSubstr(c10::str("waited 0.25 s for rank ", victim))));
    kill(victims_process, SIGKILL);
  });
}

// F30
TEST_P(ARank, WhoseSwapDiskFillsUpInAnUpdateEndsTheOthers) {
  for (const int stage : {1, 3}) {
    const Launch launch(3, [stage](const std::filesystem::path& /*folder*/) {
      const auto model = seeded<Mlp>(0, std::vector<int64_t>{201, 203});
      Engine engine = Mode{.stage = stage, .offload = Offload::nvme}.engine(model);
      run_batch(engine, *model);
      const auto update = [&] {
        engine.step();
        if (stage == 3) engine.state_dict();  // There the update goes on after `step`.
      };
      if (rank() != 1) {
        EXPECT_THAT(refusal<PeerError>(update), HasSubstr("rank 1"));
        return;
      }
      signal(SIGXFSZ, SIG_IGN);
      limit_files_to(4096);
      const std::string message = refusal<FileError>(update);
      limit_files_to(RLIM_INFINITY);
      EXPECT_THAT(message, HasSubstr("swap"));
    });
    EXPECT_THAT(launch.forks.wait(), ElementsAre(0, 0, 0)) << "stage " << stage;
  }
}

INSTANTIATE_TEST_SUITE_P(Over, ARank, ::testing::Bool(),
                         [](const auto& shares) { return shares.param ? "SharedMemory" : "Tcp"; });

}  // namespace
}  // namespace tessera::testing
