//! Policies in Lua, sandboxed and with limits on time and memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlua::{
    Error, Function, HookTriggers, Lua, LuaOptions, StdLib, Table, UserData, UserDataRef, Value,
    VmState,
};
use rustix::time::{ClockId, clock_gettime};
use yagura_config::FileError;

use crate::context::{MAX_PERIOD, PolicyContext};
use crate::policy::lock;
use crate::selector::{Pattern, Selector};

const MAX_MEMORY: usize = 16 << 20;
/// The limit on CPU time, for loading and for each quantum.
const MAX_CPU_TIME: Duration = Duration::from_millis(100);
const MAX_PATTERNS: usize = 128;
const CHUNK: &str = "policy";
const LOOP: &str = "loop";

/// Everything else could escape the sandbox, catch the error that ends a script, or run for long
/// without the time limit being checked.
const ALLOWED_GLOBALS: [(&str, &[&str]); 3] = [
    ("string", &["byte", "char", "format", "len", "lower", "sub", "upper"]),
    ("table", &["concat", "pack", "unpack"]),
    (
        "_G",
        &[
            "assert", "error", "ipairs", "math", "next", "pairs", "select", "string", "table",
            "tonumber", "tostring", "type",
        ],
    ),
];

struct Domain(Arc<Pattern>);
impl UserData for Domain {}

struct Task(usize);
impl UserData for Task {}

/// By the thread's CPU clock, which a busy host does not advance. It is set at the first check, so a
/// short call never reads the clock.
struct Deadline(Option<Duration>);

pub struct Script {
    file: String,
    lua: Lua,
}

/// The patterns that the script has used. They lie outside of Lua's memory, and so have a limit of their own.
#[derive(Default)]
struct Patterns(HashMap<String, Arc<Pattern>>);

fn pattern(lua: &Lua, text: &str) -> mlua::Result<Arc<Pattern>> {
    let mut known = lua.app_data_mut::<Patterns>().ok_or(Error::runtime(
        "the pattern cache is missing. This is a bug in Yagura; please report it",
    ))?;
    if !known.0.contains_key(text) {
        if known.0.len() == MAX_PATTERNS {
            return Err(Error::runtime(format!(
                "a script can use at most {MAX_PATTERNS} regular expressions"
            )));
        }
        known.0.insert(text.into(), Pattern::new(text).map_err(Error::runtime)?.into());
    }
    Ok(known.0[text].clone())
}

fn duration_arg(name: &str, millis: f64) -> mlua::Result<Duration> {
    Duration::try_from_secs_f64(millis / 1e3)
        .map_err(|_| Error::runtime(format!("{name} takes a non-negative number of milliseconds")))
}

fn check_time(lua: &Lua) -> mlua::Result<()> {
    let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    match lua
        .app_data_mut::<Deadline>()
        .is_some_and(|mut limit| now > *limit.0.get_or_insert(now + MAX_CPU_TIME))
    {
        true => Err(Error::runtime(format!(
            "the script ran for more than {} ms at a time. Do less work in each call",
            MAX_CPU_TIME.as_millis()
        ))),
        false => Ok(()),
    }
}

fn sandbox() -> mlua::Result<Lua> {
    let lua = Lua::new_with(StdLib::MATH | StdLib::STRING | StdLib::TABLE, LuaOptions::new())?;
    lua.set_memory_limit(MAX_MEMORY)?;
    lua.set_hook(HookTriggers::new().every_nth_instruction(100), |lua, _| {
        check_time(lua).map(|()| VmState::Continue)
    })?;
    for (library, allowed) in ALLOWED_GLOBALS {
        let library: Table = lua.globals().get(library)?;
        for (name, _) in library.pairs::<String, Value>().collect::<mlua::Result<Vec<_>>>()? {
            if !allowed.contains(&&*name) {
                library.raw_remove(name)?;
            }
        }
    }
    Ok(lua)
}

fn define_api(lua: &Lua, context: &Arc<Mutex<PolicyContext>>) -> mlua::Result<()> {
    macro_rules! define {
        ($name:ident($context:ident, $($arg:ident: $type:ty),*) $body:block) => {
            let shared = context.clone();
            let function = lua.create_function(move |_, ($($arg,)*): ($($type,)*)| {
                let $context = &mut *lock(&shared);
                $body
            })?;
            lua.globals().set(stringify!($name), function)?;
        };
    }
    let get_domain = lua.create_function(|lua, name: String| pattern(lua, &name).map(Domain))?;
    lua.globals().set("get_domain_by_name", get_domain)?;
    let weak = lua.weak();
    let pattern = move |text: &str| pattern(&weak.upgrade(), text).map(Arc::unwrap_or_clone);
    define!(get_task_by_name(context, domain: UserDataRef<Domain>, name: String, more: Option<Table>) {
        let mut selector = Selector { vm: Some(Pattern::clone(&domain.0)), process: Some(pattern(&name)?), ..Selector::default() };
        for pair in more.iter().flat_map(Table::pairs::<String, String>) {
            let (key, value) = pair?;
            match &*key {
                "user" => selector.user = Some(value.parse().map_err(|_| Error::runtime("user must be a numeric uid"))?),
                "ancestor" => selector.ancestor = Some(pattern(&value)?),
                "cgroup" => selector.cgroup = Some(pattern(&value)?),
                _ => return Err(Error::runtime(format!("unknown key {key:?}: expected user, ancestor or cgroup"))),
            }
        }
        context.add(selector, 0).map(Task).map_err(Error::runtime)
    });
    define!(get_time(context, task: UserDataRef<Task>, quanta: usize) {
        if !(1..=context.period).contains(&quanta) {
            return Err(Error::runtime(format!("get_time takes 1 to {} quanta; see set_period", context.period)));
        }
        Ok(context.recent(task.0, quanta).used_ns as f64 / 1e6)
    });
    define!(suspend(context, task: UserDataRef<Task>) {
        context.held |= 1 << task.0;
        Ok(())
    });
    define!(resume(context, task: UserDataRef<Task>) {
        context.held &= !(1 << task.0);
        Ok(())
    });
    define!(set_period(context, quanta: usize) {
        let fits = (1..=MAX_PERIOD).contains(&quanta);
        fits.then(|| context.period = quanta).ok_or(Error::runtime(format!("set_period takes 1 to {MAX_PERIOD} quanta")))
    });
    define!(set_quantum(context, millis: f64) { context.set_quantum(duration_arg("set_quantum", millis)?).map_err(Error::runtime) });
    define!(set_max_hold(context, millis: f64) { duration_arg("set_max_hold", millis).map(|max| context.max_hold = max) });
    define!(set_autonomous(context, percent: f64) {
        let fits = (0.0..=100.0).contains(&percent);
        fits.then(|| context.autonomous = percent / 100.0).ok_or(Error::runtime("set_autonomous takes a percentage from 0 to 100"))
    });
    let sched_loop =
        lua.create_function(|lua, decide: Function| lua.set_named_registry_value(LOOP, decide))?;
    lua.globals().set("sched_loop", sched_loop)
}

/// Lua gives the location as `policy:LINE:`, in its message or in the traceback after that.
fn to_file_error(file: &str, error: &Error) -> FileError {
    let (text, place) = (error.to_string(), format!("{CHUNK}:"));
    let line = text.split(&place).skip(1).find_map(|rest| rest.split_once(':')?.0.parse().ok());
    let first = text.lines().next().unwrap_or_default();
    let problem = match first.split_once(&place).and_then(|(_, rest)| rest.split_once(": ")) {
        Some((_, problem)) => problem,
        None if first.starts_with("memory error") => {
            "the script used more than 16 MiB of memory. Keep less data"
        }
        None => first.trim_start_matches("runtime error: "),
    };
    FileError { file: file.into(), line, problem: problem.chars().take(300).collect() }
}

impl Script {
    /// Runs the script, its `init` if it has one, and its loop once.
    pub fn load(
        file: &str,
        bytes: &[u8],
        context: &Arc<Mutex<PolicyContext>>,
    ) -> Result<Self, FileError> {
        let text = yagura_config::text(file, bytes)?;
        let load = || {
            let lua = sandbox()?;
            define_api(&lua, context)?;
            lua.set_app_data(Patterns::default());
            lua.set_app_data(Deadline(None));
            lua.load(text).set_name(format!("={CHUNK}")).set_mode(mlua::ChunkMode::Text).exec()?;
            lua.globals()
                .get::<Option<Function>>("init")?
                .map(|init| init.call::<()>(()))
                .transpose()?;
            match lua.named_registry_value::<Option<Function>>(LOOP)? {
                Some(_) => Ok(lua),
                None => Err(Error::runtime(
                    "the script never calls sched_loop. Pass it the function to run once per \
                     quantum",
                )),
            }
        };
        let script =
            Self { lua: load().map_err(|error| to_file_error(file, &error))?, file: file.into() };
        script.decide().map(|()| script)
    }

    pub fn decide(&self) -> Result<(), FileError> {
        self.lua.set_app_data(Deadline(None));
        let decided =
            self.lua.named_registry_value::<Function>(LOOP).and_then(|decide| decide.call(()));
        decided.map_err(|error| to_file_error(&self.file, &error))
    }
}
