//! Contenders run `perkey run` on one key in a loop while faults are injected, and the history is then checked.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `PERKEY_TEST_SEED` | decides the order of the faults, their victims and their lengths | 1 |
//! | `PERKEY_TEST_FAULTS` | how many faults | one of each kind |
//! | `PERKEY_TEST_CLAIMS` | how many claims at least | 3 for each fault |

mod etcd;
mod postgres;
mod redis;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;
use std::time::Duration;

use perkey_claim::Store;
use perkey_testing::{Process, Proxy, Signal, setting, wait_for, wait_until};
use rustix::process::{Pid, kill_process};

use super::SetOnDrop;
use super::history::{Event, violations};
use super::server::Route;
use crate::sandbox::{PERKEY, Sandbox, children};

const CONTENDERS: usize = 4;
/// Kill comes a tenth of this before a successor can start, which a busy machine must have time for.
const TTL: &str = "4";

/// A command ends at once, unless it finds the file `linger`. Then it is a fault's victim, and only KILL ends it early.
const COMMAND: &str = r#"
echo "start $PERKEY_TOKEN $1" >>history
if [ -e linger ] && rm linger; then
  trap '' TERM
  until [ -e "go-$PERKEY_TOKEN" ] || [ ! -d "$HOME" ]; do echo "alive $PERKEY_TOKEN" >>history; sleep 0.02; done
fi
echo "end $PERKEY_TOKEN" >>history
"#;

#[derive(Debug, Clone, Copy)]
enum Fault {
    KillWrapper,
    KillKeeper,
    KillHolder,
    PauseWrapper,
    PauseKeeper,
    FreezeHolder,
    KillWaiter,
    FreezeWaiter,
    DropTraffic,
    Revoke,
    LoseReplies,
    OfServer(&'static str),
}

use Fault::*;

const FAULTS: [Fault; 11] = [
    KillWrapper,
    KillKeeper,
    KillHolder,
    PauseWrapper,
    PauseKeeper,
    FreezeHolder,
    KillWaiter,
    FreezeWaiter,
    DropTraffic,
    Revoke,
    LoseReplies,
];

/// The servers of one kind of store, and what can go wrong with them.
trait Cluster {
    /// The names of the faults that [`inject`](Self::inject) knows.
    fn faults(&self) -> &'static [&'static str];

    /// Causes the fault, and returns when the servers work again.
    fn inject(&mut self, fault: &str, injector: &mut Injector<'_>);

    /// The shell script that each holder runs, with only `HOME` and perkey's variables set.
    fn command(&self) -> String {
        COMMAND.to_owned()
    }
}

/// Gives the history, which it has checked.
fn run(cluster: &mut dyn Cluster, routes: [Route; CONTENDERS + 1]) -> Vec<Event> {
    let kinds: Vec<_> =
        FAULTS.into_iter().chain(cluster.faults().iter().copied().map(OfServer)).collect();
    let (seed, faults) = (setting("SEED", 1), setting("FAULTS", kinds.len()));
    let claims_per_fault = setting("CLAIMS", 3 * faults).div_ceil(faults);
    let [observer, routes @ ..] = routes;
    let contenders = routes.map(|route| Contender { route, run: Mutex::new(None) });
    let (sandbox, command) = (Sandbox::new(), cluster.command());
    let world = World { sandbox, command, contenders, observer, over: false.into() };
    world.sandbox.touch("history");
    let file = BufReader::new(File::open(world.sandbox.path("history")).unwrap());
    let random = fastrand::Rng::with_seed(seed);
    let mut injector =
        Injector { world: &world, random, file, line: String::new(), history: vec![] };

    std::thread::scope(|threads| {
        let world = &world;
        let _ends_the_threads = SetOnDrop(&world.over);
        for number in 0..CONTENDERS {
            threads.spawn(move || world.contend(number));
        }
        threads.spawn(|| world.sample_records());
        let mut deck = vec![];
        for _ in 0..faults {
            if deck.is_empty() {
                deck = kinds.clone();
                injector.random.shuffle(&mut deck);
            }
            let fault = deck.pop().unwrap();
            world.note(match fault {
                OfServer(name) => format!("fault {name}"),
                _ => format!("fault {fault:?}"),
            });
            injector.inject(fault, cluster);
            world.note("heal".into());
            (0..claims_per_fault)
                .for_each(|_| injector.await_claim(&format!("progress after {fault:?}")));
        }
    });

    injector.read();
    let mut counts = BTreeMap::<_, u32>::new();
    for event in &injector.history {
        let kind = match event {
            Event::Start { .. } => "claims",
            Event::Succeeded(_) => "successes",
            Event::Record(_) => "records seen",
            Event::Refused(_) => "tokens refused",
            Event::Heal => "faults",
            Event::Fault(name) => name,
            _ => continue,
        };
        *counts.entry(kind).or_default() += 1;
    }
    println!("seed {seed}: {counts:?}");
    assert_eq!(violations(&injector.history), [""; 0]);
    assert!(counts["successes"] > 0 && counts["records seen"] > 0);
    injector.history
}

struct World {
    sandbox: Sandbox,
    command: String,
    contenders: [Contender; CONTENDERS],
    /// Meets no fault of the network.
    observer: Route,
    over: AtomicBool,
}

struct Contender {
    route: Route,
    /// The present run. While it is locked, its processes are neither reaped nor cleared away.
    run: Mutex<Option<Run>>,
}

struct Run {
    name: String,
    wrapper: Process,
}

impl Run {
    /// The wrapper, then the keeper, then the command, as far as they exist.
    fn processes(&self) -> Vec<u32> {
        std::iter::successors(Some(self.wrapper.id()), |pid| children(*pid).pop()).take(3).collect()
    }
}

/// A process may have ended by itself meanwhile.
fn send(processes: &[u32], signal: Signal) {
    for pid in processes {
        kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).ok();
    }
}

impl World {
    /// Does something to the network of every contender.
    fn on_links(&self, fault: impl Fn(&Proxy)) {
        self.contenders.iter().for_each(|each| each.route.apply(&fault));
    }

    fn note(&self, event: String) {
        let mut file = File::options().append(true).open(self.sandbox.path("history")).unwrap();
        file.write_all((event + "\n").as_bytes()).unwrap();
    }

    fn contend(&self, number: usize) {
        let Contender { route, run } = &self.contenders[number];
        let lock = || run.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        for count in 0.. {
            let name = format!("{number}-{count}");
            let mut command = std::process::Command::new(PERKEY);
            command.args([
                "run",
                "-q",
                "--store",
                &route.address,
                "--ttl",
                TTL,
                "--once-for",
                &name,
            ]);
            command.args(["k", "--", "/bin/sh", "-c", &self.command, "sh", &name]);
            command
                .env_clear()
                .env("KUBECONFIG", &route.kubeconfig)
                .env("HOME", self.sandbox.path(""));
            let wrapper = Process::spawn(
                command.current_dir(self.sandbox.path("")),
                self.sandbox.path(&format!("{number}.log")),
            );
            *lock() = Some(Run { name: name.clone(), wrapper });
            let status = loop {
                sleep(Duration::from_millis(5));
                if self.over.load(Relaxed) {
                    return drop(lock().take());
                }
                let mut run = lock();
                if let Some(status) = run.as_mut().unwrap().wrapper.exit_status() {
                    *run = None;
                    break status;
                }
            };
            match status.code() {
                Some(0) => self.note(format!("succeeded {name}")),
                None | Some(69 | 74 | 76 | 137) => sleep(Duration::from_millis(50)),
                Some(code) => {
                    panic!("exit {code}: {:#?}", self.sandbox.lines(&format!("{number}.log")))
                }
            }
        }
    }

    /// Notes what the store has on record, whatever the runs say.
    #[tokio::main(flavor = "current_thread")]
    async fn sample_records(&self) {
        let builder = Store::builder(&self.observer.address).kubeconfig(&self.observer.kubeconfig);
        let (store, mut last) = (builder.open().await.unwrap(), None);
        while !self.over.load(Relaxed) {
            let status =
                store.list("").await.ok().and_then(|mut keys| keys.pop()).map(Result::unwrap);
            let token = status.and_then(|status| status.success()?.holder().token());
            if let Some(token) = token.filter(|token| last.replace(*token) != Some(*token)) {
                self.note(format!("record {token}"));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

struct Injector<'a> {
    world: &'a World,
    random: fastrand::Rng,
    file: BufReader<File>,
    /// As much of the next line as has been written.
    line: String,
    history: Vec<Event>,
}

/// A holder whose command stays until this is dropped.
struct Victim<'a> {
    world: &'a World,
    number: usize,
    token: u128,
    run: MutexGuard<'a, Option<Run>>,
    processes: [u32; 3],
}

impl Victim<'_> {
    fn let_go(&self) {
        self.world.sandbox.touch(&format!("go-{}", self.token));
    }
}

impl Drop for Victim<'_> {
    fn drop(&mut self) {
        self.let_go();
    }
}

impl<'a> Injector<'a> {
    /// Reads the new events.
    fn read(&mut self) -> &[Event] {
        let known = self.history.len();
        while self.file.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            self.history.push(Event::parse(&std::mem::take(&mut self.line)));
        }
        &self.history[known..]
    }

    /// Waits for a command that starts after this call.
    fn await_claim(&mut self, what: &str) {
        self.read();
        wait_until(what, || self.read().iter().any(|event| matches!(event, Event::Start { .. })));
    }

    /// Makes the next holder stay. On a stalled machine it may lose its claim first, and then the next is taken.
    fn victim(&mut self) -> Victim<'a> {
        let world = self.world;
        wait_for("a victim", || {
            self.read();
            world.sandbox.touch("linger");
            let alive =
                |event: &Event| if let Event::Alive(token) = event { Some(*token) } else { None };
            let token = wait_for("a holder", || {
                self.read()
                    .iter()
                    .filter_map(alive)
                    .next_back()
                    .filter(|token| !world.sandbox.has(&format!("go-{token}")))
            });
            let name = self.history.iter().rev().find_map(|event| match event {
                Event::Start { token: started, run } if *started == token => Some(run),
                _ => None,
            })?;
            let number: usize = name.split_once('-')?.0.parse().unwrap();
            let run = world.contenders[number].run.lock().unwrap();
            let processes =
                run.as_ref().filter(|run| run.name == *name)?.processes().try_into().ok()?;
            Some(Victim { world, number, token, run, processes })
        })
    }

    /// Every other time, keeps a command running.
    fn maybe_victim(&mut self) -> Option<Victim<'a>> {
        self.random.bool().then(|| self.victim())
    }

    fn inject(&mut self, fault: Fault, cluster: &mut dyn Cluster) {
        let world = self.world;
        match fault {
            // These strike wherever the contenders happen to be.
            LoseReplies => {
                for _ in 0..5 {
                    self.await_claim("progress between lost replies");
                    sleep(Duration::from_millis(self.random.u64(..30)));
                    world.on_links(Proxy::lose_replies);
                    sleep(Duration::from_millis(self.random.u64(20..400)));
                    world.on_links(Proxy::heal);
                }
            }
            OfServer(name) => cluster.inject(name, self),
            KillWaiter | FreezeWaiter => self.strike_waiter(fault),
            _ => self.strike_holder(fault),
        }
    }

    fn strike_waiter(&mut self, fault: Fault) {
        let victim = self.victim();
        let waiter =
            &self.world.contenders[(victim.number + self.random.usize(1..CONTENDERS)) % CONTENDERS];
        sleep(Duration::from_millis(self.random.u64(..300)));
        let mut run =
            wait_for("a waiter", || Some(waiter.run.lock().unwrap()).filter(|run| run.is_some()));
        let run = run.as_mut().unwrap();
        let processes = run.processes();
        match fault {
            KillWaiter => run.wrapper.kill(),
            _ => send(&processes, Signal::STOP),
        }
        drop(victim);
        // Each of the others has then gone past its place in the queue.
        (0..CONTENDERS).for_each(|_| self.await_claim("progress past the waiter"));
        if let FreezeWaiter = fault {
            send(&processes, Signal::CONT);
        }
    }

    fn strike_holder(&mut self, fault: Fault) {
        let (world, mut victim) = (self.world, self.victim());
        let (route, token) = (&world.contenders[victim.number].route, victim.token);
        let [wrapper, keeper, _] = victim.processes;
        let observe = |line: String| world.sandbox.run(&world.observer.line(&line));
        // At any point between two renewals.
        sleep(Duration::from_millis(self.random.u64(..700)));
        match fault {
            KillWrapper => send(&[wrapper], Signal::KILL),
            KillKeeper => send(&[keeper], Signal::KILL),
            KillHolder => {
                send(&[keeper], Signal::KILL);
                victim.run.as_mut().unwrap().wrapper.kill();
            }
            PauseWrapper => {
                send(&[wrapper], Signal::STOP);
                route.apply(Proxy::drop_traffic);
            }
            PauseKeeper => send(&[keeper], Signal::STOP),
            FreezeHolder => {
                send(&victim.processes, Signal::STOP);
                world.note(format!("frozen {token}"));
            }
            DropTraffic => route.apply(Proxy::drop_traffic),
            _ => drop(observe("perkey revoke k".into())),
        }
        self.await_claim(&format!("a successor after {fault:?}"));
        if let FreezeHolder = fault {
            if observe(format!("perkey check k {token}")).code == 1 {
                world.note(format!("refused {token}"));
            }
            // The command goes first, so that it can exit 0 and tempt its keeper to record that.
            victim.let_go();
            send(&victim.processes[2..], Signal::CONT);
            wait_until("the thawed command to end", || {
                crate::sandbox::state(victim.processes[2]).is_none()
            });
            send(&[keeper], Signal::CONT);
        }
        victim.run.as_mut().unwrap().wrapper.signal(Signal::CONT);
        route.apply(Proxy::heal);
    }
}
